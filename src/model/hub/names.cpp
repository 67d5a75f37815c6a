#include "model/hub/names.h"

#include <algorithm>
#include <charconv>

namespace pd::hub {
namespace {

constexpr auto kNone = std::string_view::npos;

bool is_id_part(std::string_view part) {
  const auto is_mark = [](char c) { return c == '.' || c == '-'; };
  return !part.empty() && part.size() <= 96 && !is_mark(part.front()) && !is_mark(part.back()) &&
         part.find("--") == kNone && part.find("..") == kNone &&
         lower_case(part).find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_.-") == kNone;
}

bool is_hex(std::string_view text) { return text.find_first_not_of("0123456789abcdef") == kNone; }

}  // namespace

bool is_model_id(std::string_view name) {
  const std::size_t slash = name.find('/');
  return slash != kNone && is_id_part(name.substr(0, slash)) && is_id_part(name.substr(slash + 1));
}

bool is_plain_name(std::string_view name) {
  const auto is_unsafe = [](unsigned char c) { return c < ' ' || c == '/' || c == '\\'; };
  return !name.empty() && name.size() <= 200 && name.front() != '.' &&
         std::none_of(name.begin(), name.end(), is_unsafe);
}

bool is_sha1(std::string_view text) { return text.size() == 40 && is_hex(text); }

bool is_sha256(std::string_view text) { return text.size() == 64 && is_hex(text); }

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

std::optional<std::uint64_t> parse_count(std::string_view digits) {
  std::uint64_t value = 0;
  const char* begin = digits.data();
  const char* end = begin + digits.size();
  const auto result = std::from_chars(begin, end, value);
  if (result.ec != std::errc() || result.ptr != end) return std::nullopt;
  return value;
}

}  // namespace pd::hub
