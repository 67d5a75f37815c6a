#include "text/reply/value_reader.h"

#include <fmt/format.h>

#include <charconv>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/utf8.h"
#include "text/reply/pattern.h"

namespace pd {
namespace {

constexpr std::size_t kMaxLookahead = 1024;

bool is_among(char byte, std::string_view bytes) { return bytes.find(byte) != bytes.npos; }

// The number in the \uXXXX that starts the text, or -1.
int code_unit(std::string_view text) {
  unsigned unit = 0;
  if (text.size() < 6 || !text.starts_with("\\u")) return -1;
  return std::from_chars(text.data() + 2, text.data() + 6, unit, 16).ptr == text.data() + 6
             ? static_cast<int>(unit)
             : -1;
}

}  // namespace

void append_escaped(std::string_view text, std::string& out) {
  constexpr std::string_view kBytes = "\"\\\n\r\t";
  for (const char byte : text) {
    if (is_among(byte, kBytes)) {
      out += {'\\', "\"\\nrt"[kBytes.find(byte)]};
    } else if (static_cast<unsigned char>(byte) < ' ') {
      out += fmt::format("\\u{:04x}", static_cast<int>(byte));
    } else {
      out += byte;
    }
  }
}

std::string_view scalar_json(std::string_view word) {
  if (word == "true" || word == "True") return "true";
  if (word == "false" || word == "False") return "false";
  if (word == "null" || word == "None") return "null";
  return word.find_first_of("-0123456789") == 0 && Json::accept(word) ? word : "";
}

ValueReader ValueReader::within_object() {
  ValueReader reader;
  reader.open_ = "}";
  reader.expects_ = Expects::kComma;
  return reader;
}

std::size_t ValueReader::read(std::string_view text, std::string& out) {
  std::size_t used = 0;
  while (used < text.size() && !done()) {
    const std::string_view rest = text.substr(used);
    const std::size_t more = quote_.empty() ? read_outside(rest, out) : read_in_string(rest, out);
    if (more == 0) break;
    used += more;
  }
  return used;
}

std::size_t ValueReader::read_outside(std::string_view text, std::string& out) {
  const char byte = text.front();
  if (!own_quote_.empty() && text.size() < own_quote_.size() && own_quote_.starts_with(text))
    return 0;
  if (const bool own = !own_quote_.empty() && text.starts_with(own_quote_);
      own || byte == '"' || byte == '\'') {
    begin_item(out);
    out += '"';
    quote_ = own ? own_quote_ : std::string(1, byte);
    return quote_.size();
  }
  if (byte == '<' || (open_.empty() && is_among(byte, "}])"))) {
    mended_ = true;
    if (open_.empty()) out += "null";
    while (!open_.empty()) close(out);
    expects_ = Expects::kComma;
    return 0;
  }
  if (is_space(byte)) {
    if (!open_.empty()) held_ += byte;
  } else if (is_among(byte, "}])")) {
    close(out);
  } else if (is_among(byte, ":=") && expects_ == Expects::kColon) {
    out += std::exchange(held_, {}) + ':';
    expects_ = Expects::kValue;
  } else if (byte == ',' && expects_ == Expects::kComma) {
    held_ += ',';
    expects_ = open_.back() == '}' ? Expects::kKey : Expects::kValue;
  } else if (is_among(byte, ",:=")) {
    mended_ = true;
  } else if (is_among(byte, "{[(")) {
    begin_item(out);
    if (expects_ == Expects::kKey) out += R"("":)";
    const bool is_object = byte == '{' || (byte == '(' && open_.empty());
    out += is_object ? '{' : '[';
    open_ += is_object ? '}' : ']';
    expects_ = is_object ? Expects::kKey : Expects::kValue;
  } else {
    return read_word(text, out);
  }
  return 1;
}

std::size_t ValueReader::read_word(std::string_view text, std::string& out) {
  text = text.substr(0, kMaxLookahead);
  std::size_t length = text.find_first_of(",:={}[]()<\"\n");
  if (length == text.npos && text.size() < kMaxLookahead) return 0;
  if (length == text.npos) length = std::max<std::size_t>(valid_utf8_prefix(text), 1);
  const std::string_view word = trim_end(text.substr(0, length));
  begin_item(out);
  if (const std::string_view json = scalar_json(word);
      expects_ == Expects::kValue && !json.empty()) {
    out += json;
  } else {
    mended_ |= expects_ == Expects::kValue;
    out += '"';
    append_escaped(word, out);
    out += '"';
  }
  end_item();
  return word.size();
}

std::size_t ValueReader::read_in_string(std::string_view text, std::string& out) {
  const bool is_raw = quote_ == own_quote_;
  if (text.size() < quote_.size() && quote_.starts_with(text)) return 0;
  if (text.front() == '\\' && !is_raw) return read_escape(text, out);
  bool closes = text.starts_with(quote_);
  if (closes && !is_raw && !open_.empty()) {
    // One that is followed by more text was meant to be escaped.
    const std::string_view after = text.substr(1, kMaxLookahead);
    const std::string_view next = trim_start(after);
    if (next.empty() && after.size() < kMaxLookahead) return 0;
    closes = next.empty() || is_among(next.front(), expects_ == Expects::kKey ? ":=" : ",}])") ||
             next.starts_with("</") ||
             (next.size() < after.size() && next.front() == quote_.front());
    if (next == "<") return 0;
    mended_ |= !closes;
  }
  if (!closes) {
    append_escaped(text.substr(0, 1), out);
    return 1;
  }
  out += '"';
  end_item();
  return std::exchange(quote_, {}).size();
}

std::size_t ValueReader::read_escape(std::string_view text, std::string& out) {
  constexpr std::size_t kUnitBytes = 6;
  // Whether the text may yet become a \uXXXX.
  const auto is_partial = [](std::string_view part) {
    return part.size() < kUnitBytes &&
           code_unit(std::string(part) += std::string_view("\\u0000").substr(part.size())) >= 0;
  };
  if (is_partial(text)) return 0;
  if (text[1] == '\'' || is_among(text[1], "\"\\/bfnrt")) {
    out += text[1] == '\'' ? "'" : text.substr(0, 2);
    return 2;
  }
  const int unit = code_unit(text);
  if (unit < 0) {
    out += "\\\\";
    return 1;
  }
  const bool is_high = unit >> 10 == 0xD800 >> 10;
  if (is_high && is_partial(text.substr(kUnitBytes))) return 0;
  const bool is_pair = is_high && code_unit(text.substr(kUnitBytes)) >> 10 == 0xDC00 >> 10;
  const std::size_t length = is_pair ? 2 * kUnitBytes : kUnitBytes;
  out += is_pair || unit >> 11 != 0xD800 >> 11 ? text.substr(0, length) : "\\ufffd";
  return length;
}

void ValueReader::begin_item(std::string& out) {
  mended_ |= expects_ == Expects::kComma || expects_ == Expects::kColon;
  if (expects_ == Expects::kComma) {
    out += ',';
    expects_ = open_.back() == '}' ? Expects::kKey : Expects::kValue;
  } else if (expects_ == Expects::kColon) {
    out += ':';
    expects_ = Expects::kValue;
  }
  out += std::exchange(held_, {});
}

void ValueReader::end_item() {
  expects_ = expects_ == Expects::kKey ? Expects::kColon : Expects::kComma;
}

void ValueReader::close(std::string& out) {
  const bool lacks_value =
      open_.back() == '}' && (expects_ == Expects::kColon || expects_ == Expects::kValue);
  if (lacks_value) out += expects_ == Expects::kColon ? ":null" : "null";
  mended_ |= lacks_value;
  std::erase(held_, ',');
  out += std::exchange(held_, {}) + open_.back();
  open_.pop_back();
  expects_ = Expects::kComma;
}

}  // namespace pd
