#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace pd::jinja {

struct Lexeme {
  enum Type { kText, kPrintOpen, kBlockOpen, kClose, kName, kString, kNumber, kSymbol, kEnd };

  Type type = kEnd;
  std::string text;  // For a string, with its escapes resolved.
  int line = 1;
};

// Splits valid UTF-8 as Jinja does with trim_blocks and lstrip_blocks on. The last lexeme is kEnd.
// Throws Error, naming the line.
std::vector<Lexeme> lex(std::string_view source);

// A parser's place among the lexemes. It stays at kEnd once it is there.
class Cursor {
 public:
  explicit Cursor(std::vector<Lexeme> lexemes) : lexemes_(std::move(lexemes)) {}

  const Lexeme& peek(std::size_t ahead = 0) const;
  const Lexeme& next();
  int line() const { return peek().line; }

  // `word` is a name or a symbol.
  bool at(std::string_view word, std::size_t ahead = 0) const;
  bool skip(std::string_view word);

  // These throw Error if something else comes next.
  void expect(std::string_view word);
  const std::string& expect(Lexeme::Type type, std::string_view wanted);
  [[noreturn]] void refuse(std::string_view wanted) const;

 private:
  std::vector<Lexeme> lexemes_;
  std::size_t at_ = 0;
};

}  // namespace pd::jinja
