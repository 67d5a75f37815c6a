#include "base/json.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"

namespace pd {
namespace {

constexpr std::int64_t kMaxOrderedKeys = 20'000;
// Of elements, members, arrays and objects. Each takes many times the memory of its text.
constexpr std::int64_t kMaxOrderedValues = 2'500'000;

// The parser does not recurse, but copying, comparing and printing a value do. And an object that
// keeps its keys' order compares each new key with all before it.
void check_shape(std::string_view text, std::string_view source, bool ordered) {
  std::vector<std::int64_t> keys;  // so far, in each open value
  std::int64_t comparisons = 0;
  std::int64_t values = 0;
  bool quoted = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    values += !quoted && (c == ',' || c == '[' || c == '{');
    if (ordered && values > kMaxOrderedValues) {
      fail("{} has too many values; the limit is {}", source, kMaxOrderedValues);
    }
    if (c == '"') {
      quoted = !quoted;
    } else if (quoted) {
      at += c == '\\';
    } else if (c == '[' || c == '{') {
      keys.push_back(0);
      if (keys.size() > kMaxJsonDepth) {
        fail("{} nests deeper than the limit of {} levels", source, kMaxJsonDepth);
      }
    } else if (!keys.empty() && (c == ']' || c == '}')) {
      keys.pop_back();
    } else if (!keys.empty() && c == ':' && ordered) {
      comparisons += keys.back()++;
      if (comparisons > kMaxOrderedKeys * kMaxOrderedKeys / 2) {
        fail("{} has too many keys; the limit is {} in one object, or fewer in several", source,
             kMaxOrderedKeys);
      }
    }
  }
}

// Python writes this word, which JSON lacks, and Mamba's configs have it. It becomes a huge number.
std::string without_infinity(std::string text) {
  constexpr std::string_view kWord = "Infinity";
  bool quoted = false;
  for (std::size_t at = 0, last = text.rfind(kWord); last != std::string::npos && at <= last;
       ++at) {
    if (text[at] == '"') {
      quoted = !quoted;
    } else if (quoted) {
      at += text[at] == '\\';
    } else if (text[at] == 'I' && text.compare(at, kWord.size(), kWord) == 0) {
      text.replace(at, kWord.size(), "1.00e308");
    }
  }
  return text;
}

template <class J>
J parse(std::string_view text, std::string_view source) {
  check_shape(text, source, std::is_same_v<J, OrderedJson>);
  try {
    return J::parse(text);
  } catch (const nlohmann::json::exception& error) {
    // Drop the library's error code, and its echo of the input, which can be of any length.
    std::string_view cause = error.what();
    cause.remove_prefix(cause.find("] ") + 2);
    cause = cause.substr(0, std::min<std::size_t>(cause.find("; last read"), 200));
    fail("{} is not valid JSON ({}); mend it", source, cause);
  }
}

}  // namespace

Json parse_json(std::string_view text, std::string_view source) {
  return parse<Json>(text, source);
}

OrderedJson parse_ordered_json(std::string_view text, std::string_view source) {
  return parse<OrderedJson>(text, source);
}

Json read_json_object(const std::filesystem::path& path) {
  const std::string text = without_infinity(decode_text(read_file(path), path.string()));
  refuse_lfs_pointer(text, path);
  Json value = parse_json(text, path.string());
  if (!value.is_object()) fail("{} must hold a JSON object; get a fresh copy", path.string());
  return value;
}

}  // namespace pd
