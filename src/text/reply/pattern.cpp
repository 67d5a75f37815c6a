#include "text/reply/pattern.h"

#include <algorithm>

namespace pd {
namespace {

constexpr std::size_t kMaxMarkerBytes = 64;
constexpr std::size_t kMaxGap = 256;
constexpr std::size_t kMaxSlotBytes = 1024;

// The length of the marker that starts the text, or 0.
std::size_t marker_length(std::string_view text) {
  if (!text.starts_with('<') && !text.starts_with('[')) return 0;
  const bool angled = text.front() == '<';
  for (std::size_t at = 1; at < std::min(text.size(), kMaxMarkerBytes); ++at) {
    const char byte = text[at];
    if (byte == (angled ? '>' : ']')) return at > 1 ? at + 1 : 0;
    const bool fits =
        angled ? byte != '<' && !is_space(byte) && !is_slot(byte)
               : (byte >= 'A' && byte <= 'Z') || byte == '_' || byte == '/' || byte == ' ';
    if (!fits) break;
  }
  return 0;
}

// How much of the text the slot takes, which may be all of it. `following` is the pattern's next
// byte.
std::size_t slot_length(char slot, char following, std::string_view text, const ToolTable* tools) {
  std::size_t length = 0;
  const auto takes = [&](char byte) {
    if (slot == kNumberSlot) return byte >= '0' && byte <= '9';
    if (slot == kKeySlot) return byte != following && byte != '\n';
    const bool in_word = byte != following && (is_word_byte(byte) || byte == '-');
    return in_word || (slot == kNameSlot && tools && tools->has_prefix(text.substr(0, length + 1)));
  };
  while (length < text.size() && length <= kMaxSlotBytes && takes(text[length])) ++length;
  return length;
}

}  // namespace

std::string_view trim_start(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(kSpaces), text.size()));
}

std::string_view trim_end(std::string_view text) {
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

std::vector<std::string_view> units_of(std::string_view pattern) {
  std::vector<std::string_view> units;
  for (std::string_view rest; !(rest = trim_start(pattern)).empty();) {
    const std::size_t word = std::ranges::find_if_not(rest, is_word_byte) - rest.begin();
    const std::size_t length =
        pattern.size() - rest.size() + std::max({marker_length(rest), word, std::size_t{1}});
    units.push_back(pattern.substr(0, length));
    pattern.remove_prefix(length);
  }
  return units;
}

bool is_marker(std::string_view unit) { return marker_length(trim_start(unit)) > 0; }

std::string_view lead_of(std::string_view pattern) {
  pattern = trim_start(pattern);
  if (const std::size_t length = marker_length(pattern)) return pattern.substr(0, length);
  const auto ends = [](char byte) { return is_space(byte) || is_slot(byte); };
  return pattern.substr(0, std::ranges::find_if(pattern, ends) - pattern.begin());
}

Match match(std::string_view pattern, std::string_view text, const ToolTable* tools) {
  Match result;
  char before = ' ';
  while (!trim_start(pattern).empty()) {
    const bool spaced = is_space(pattern.front());
    pattern = trim_start(pattern);
    const char wanted = pattern.front();
    pattern.remove_prefix(1);
    if (spaced || (before != '<' && !(is_word_byte(before) && is_word_byte(wanted)))) {
      const std::string_view gap = text.substr(result.length, kMaxGap);
      result.length += gap.size() - trim_start(gap).size();
    }
    before = wanted;
    const std::string_view rest = text.substr(result.length);
    if (rest.empty()) return {Match::kSoFar};
    if (!is_slot(wanted)) {
      if (rest.front() != wanted) return {};
      ++result.length;
      continue;
    }

    const char following = trim_start(pattern).empty() ? '\n' : trim_start(pattern).front();
    const std::string_view taken = rest.substr(0, slot_length(wanted, following, rest, tools));
    if (taken.empty() || taken.size() > kMaxSlotBytes) return {};
    if (wanted == kNameSlot && !(tools && tools->has_prefix(taken))) return {};
    if (taken.size() == rest.size()) return {Match::kSoFar};
    if (wanted == kNameSlot) result.tool = tools->find(taken);
    if (wanted == kNameSlot && !result.tool) return {};
    if (wanted == kKeySlot) result.key = trim_end(taken);
    result.length += taken.size();
  }
  result.status = Match::kYes;
  return result;
}

bool ends_as(std::string_view pattern, std::string_view text) {
  const std::vector<std::string_view> units = units_of(pattern);
  for (auto unit = units.rbegin(); unit != units.rend(); ++unit) {
    text = trim_end(text);
    if (!text.ends_with(trim_start(*unit))) return false;
    text.remove_suffix(trim_start(*unit).size());
  }
  return !units.empty();
}

}  // namespace pd
