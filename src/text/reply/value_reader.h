#pragma once

#include <string>
#include <string_view>

namespace pd {

// Turns one value into valid JSON as it arrives. It takes JSON, Python's literals and keyword
// arguments, and bare keys, and mends what models get wrong: a raw line break or quote in a string,
// a bad escape, a missing or trailing comma, a wrong bracket. Valid JSON comes out as it went in.
class ValueReader {
 public:
  // A string between two of `quote`, if that is given, has no escapes.
  explicit ValueReader(std::string_view quote = {}) : own_quote_(quote) {}
  // For the rest of an object, after one of its values.
  static ValueReader within_object();

  // Adds to `out`, and returns how much of `text` it has used. Give it the rest again, with more.
  // A marker outside a string ends the value, and is not used.
  std::size_t read(std::string_view text, std::string& out);
  bool done() const { return expects_ == Expects::kComma && open_.empty(); }
  // Whether it has taken anything that is not JSON or Python.
  bool mended() const { return mended_; }

 private:
  enum class Expects { kValue, kKey, kColon, kComma };

  // Each takes one step, and returns the bytes used; 0 if it needs more.
  std::size_t read_outside(std::string_view text, std::string& out);
  std::size_t read_word(std::string_view text, std::string& out);
  std::size_t read_in_string(std::string_view text, std::string& out);
  std::size_t read_escape(std::string_view text, std::string& out);

  void begin_item(std::string& out);
  void end_item();
  void close(std::string& out);

  std::string own_quote_;
  std::string open_;   // the brackets that would close what is open
  std::string quote_;  // that would close the string, if one is open
  std::string held_;   // a comma, and white space, until an item follows
  Expects expects_ = Expects::kValue;
  bool mended_ = false;
};

// As it would stand in a JSON string.
void append_escaped(std::string_view text, std::string& out);

// The JSON for a number, or for a word such as true or None; otherwise "".
std::string_view scalar_json(std::string_view word);

}  // namespace pd
