#include "text/chat/jinja/lexer.h"

#include <algorithm>

#include "text/chat/jinja/strings.h"

namespace pd::jinja {
namespace {

constexpr std::size_t kMaxNameBytes = 256;

// Jinja turns every line end into LF, and drops the last one.
std::string normalize_lines(std::string_view source) {
  std::string text;
  for (std::size_t at = 0; at < source.size(); ++at) {
    if (!source.substr(at).starts_with("\r\n")) text += source[at] == '\r' ? '\n' : source[at];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

bool starts_with_digit(std::string_view text) {
  return !text.empty() && text[0] >= '0' && text[0] <= '9';
}

std::string_view skip_word(std::string_view text) {
  for (std::string_view rest = text; !rest.empty(); text = rest) {
    const char32_t character = pop_front(rest);
    if (character != '_' && !is_letter(character) && !is_digit(character)) break;
  }
  return text;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  int line() const { return line_; }

  std::vector<Lexeme> run() {
    while (true) {
      std::size_t at = rest_.find('{');
      while (at != kNotFound && rest_.substr(at + 1, 1).find_first_of("{%#") == kNotFound) {
        at = rest_.find('{', at + 1);
      }
      if (at == kNotFound) break;
      const char kind = rest_[at + 1];
      read_text_and_opening(at);
      if (kind == '#') {
        read_comment();
      } else if (kind != '%' || !read_raw()) {
        read_tag(kind == '%');
      }
    }
    emit(Lexeme::kText, rest_);
    take(rest_.size());
    emit(Lexeme::kEnd, "");
    return std::move(lexemes_);
  }

 private:
  void emit(Lexeme::Type type, std::string_view text) {
    if (type == Lexeme::kText && text.empty()) return;
    lexemes_.push_back({type, std::string(text), line_});
  }

  std::string_view take(std::size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    line_ += std::count(taken.begin(), taken.end(), '\n');
    rest_.remove_prefix(taken.size());
    return taken;
  }

  // `tail` is a suffix of what is left.
  std::string_view take_up_to(std::string_view tail) { return take(rest_.size() - tail.size()); }

  bool skip(std::string_view text) { return rest_.starts_with(text) && !take(text.size()).empty(); }

  char previous() const {
    return rest_.size() == source_.size() ? '\n' : source_[source_.size() - rest_.size() - 1];
  }

  // Emits `size` bytes of text, less the space that the tag after them strips.
  void read_text_and_opening(std::size_t size) {
    const bool starts_line = previous() == '\n';
    std::string_view text = take(size);
    const bool prints = take(2) == "{{";
    if (skip("-")) {
      text = trim_right(text);
    } else if (!skip("+") && !prints) {
      const std::size_t last_line = text.rfind('\n') + 1;
      if ((last_line > 0 || starts_line) && trim_left(text.substr(last_line)).empty()) {
        text = text.substr(0, last_line);
      }
    }
    emit(Lexeme::kText, text);
  }

  // If the tag closes here, consumes that and the space that it strips.
  bool read_closing(const std::string& closing) {
    const bool prints = closing == "}}";
    if (skip("-" + closing)) {
      take_up_to(trim_left(rest_));
    } else if (skip(closing)) {
      if (!prints) skip("\n");
    } else {
      return !prints && skip("+" + closing);
    }
    return true;
  }

  void read_comment() {
    const std::size_t end = rest_.find("#}");
    if (end == kNotFound) fail("a comment is never closed");
    take(end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+') ? end - 1 : end);
    read_closing("#}");
  }

  // If the inside of a tag, `text`, holds only `word`: the text from the tag's closing on.
  static std::optional<std::string_view> after_sole_word(std::string_view text,
                                                         std::string_view word) {
    text = trim_left(text);
    if (!text.starts_with(word)) return {};
    text = trim_left(text.substr(word.size()));
    if (text.starts_with("%}") || text.starts_with("-%}") || text.starts_with("+%}")) return text;
    return {};
  }

  bool read_raw() {
    const auto closing = after_sole_word(rest_, "raw");
    if (!closing) return false;
    take_up_to(*closing);
    if (!skip("%}")) read_closing("%}");  // This tag alone keeps the newline after it.
    for (std::size_t at = rest_.find("{%"); at != kNotFound; at = rest_.find("{%", at + 2)) {
      std::string_view inside = rest_.substr(at + 2);
      if (inside.starts_with('-') || inside.starts_with('+')) inside.remove_prefix(1);
      if (const auto end = after_sole_word(inside, "endraw")) {
        read_text_and_opening(at);
        take_up_to(*end);
        return read_closing("%}");
      }
    }
    fail("'raw' is never closed");
  }

  void read_tag(bool block) {
    emit(block ? Lexeme::kBlockOpen : Lexeme::kPrintOpen, "");
    const int opened = line_;
    for (int braces = 0;;) {
      take_up_to(trim_left(rest_));
      if (rest_.empty()) fail("the tag opened on line {} is never closed", opened);
      const int line = line_;
      if (braces == 0 && read_closing(block ? "%}" : "}}")) {
        lexemes_.push_back({Lexeme::kClose, block ? "%}" : "}}", line});
        return;
      }
      braces += rest_[0] == '{' ? 1 : rest_[0] == '}' && braces > 0 ? -1 : 0;
      read_lexeme();
    }
  }

  void read_lexeme() {
    if (rest_[0] == '"' || rest_[0] == '\'') return read_string();
    if (starts_with_digit(rest_)) return read_number();
    if (const std::string_view name = take_up_to(skip_word(rest_)); !name.empty()) {
      if (name.size() > kMaxNameBytes) fail("a name is over the limit of {} bytes", kMaxNameBytes);
      return emit(Lexeme::kName, name);
    }
    for (const std::string_view pair : {"//", "**", "==", "!=", "<=", ">="}) {
      if (skip(pair)) return emit(Lexeme::kSymbol, pair);
    }
    emit(Lexeme::kSymbol, take(byte_offset(rest_, 1)));
  }

  void read_number() {
    const auto skip_digits = [](std::string_view text) {
      return text.substr(std::min(text.size(), text.find_first_not_of("0123456789_")));
    };
    std::string_view tail = skip_digits(rest_);
    if (rest_[0] == '0' && rest_.substr(1, 1).find_first_of("xob") == 0) {
      tail = skip_word(rest_);
    } else if (previous() != '.') {  // In a.0.1 the numbers are indices.
      if (tail.starts_with('.') && starts_with_digit(tail.substr(1))) {
        tail = skip_digits(tail.substr(1));
      }
      if (tail.starts_with('e') || tail.starts_with('E')) {
        const std::string_view power = tail.substr(tail.substr(1, 1).find_first_of("+-") ? 1 : 2);
        if (starts_with_digit(power)) tail = skip_digits(power);
      }
    }
    emit(Lexeme::kNumber, take_up_to(tail));
  }

  void read_string() {
    const std::string_view quote = take(1);
    const int opened = line_;
    std::string text;
    while (!skip(quote)) {
      if (rest_.empty()) fail("the string opened on line {} is never closed", opened);
      text += skip("\\") ? read_escape() : std::string(take(1));
    }
    emit(Lexeme::kString, text);
  }

  // As in Python, the backslash of an unknown escape stays.
  std::string read_escape() {
    if (skip("\n") || rest_.empty()) return "";
    if (const std::size_t at = std::string_view("\\'\"abfnrtv").find(rest_[0]); at != kNotFound) {
      take(1);
      return {"\\'\"\a\b\f\n\r\t\v"[at]};
    }
    if (const std::size_t octal = std::min<std::size_t>(rest_.find_first_not_of("01234567"), 3)) {
      return encode(*parse_integer(take(octal), 8));
    }
    if (rest_[0] == 'N') fail("the escape \\N is not supported");
    const std::size_t size = skip("x") ? 2 : skip("u") ? 4 : skip("U") ? 8 : 0;
    if (size == 0) return "\\";
    const std::string_view digits = take(size);
    const bool hex =
        digits.size() == size && digits.find_first_not_of("0123456789abcdefABCDEF") == kNotFound;
    const std::int64_t code = hex ? *parse_integer(digits, 16) : -1;
    if (code < 0 || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) {
      fail("an escape in a string names no Unicode character");
    }
    return encode(code);
  }

  std::string_view source_;
  std::string_view rest_;
  int line_ = 1;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> lex(std::string_view source) {
  const std::string text = normalize_lines(source);
  Lexer lexer(text);
  try {
    return lexer.run();
  } catch (const Error& error) {
    fail("line {}: {}", lexer.line(), error.what());
  }
}

const Lexeme& Cursor::peek(std::size_t ahead) const {
  return lexemes_[std::min(at_ + ahead, lexemes_.size() - 1)];
}

const Lexeme& Cursor::next() {
  const Lexeme& current = peek();
  ++at_;
  return current;
}

bool Cursor::at(std::string_view word, std::size_t ahead) const {
  const Lexeme& lexeme = peek(ahead);
  return (lexeme.type == Lexeme::kName || lexeme.type == Lexeme::kSymbol) && lexeme.text == word;
}

bool Cursor::skip(std::string_view word) {
  if (!at(word)) return false;
  next();
  return true;
}

void Cursor::expect(std::string_view word) {
  if (!skip(word)) refuse(fmt::format("'{}'", word));
}

const std::string& Cursor::expect(Lexeme::Type type, std::string_view wanted) {
  if (peek().type != type) refuse(wanted);
  return next().text;
}

void Cursor::refuse(std::string_view wanted) const {
  if (peek().type == Lexeme::kEnd) fail("expected {} before the end", wanted);
  fail("expected {}, but found '{}'", wanted, peek().text);
}

}  // namespace pd::jinja
