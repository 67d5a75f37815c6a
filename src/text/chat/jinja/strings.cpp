#include "text/chat/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <charconv>
#include <locale>
#include <sstream>

#include "base/utf8.h"

namespace pd::jinja {
namespace {

bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

utf8proc_category_t category_of(char32_t character) {
  return utf8proc_category(static_cast<utf8proc_int32_t>(character));
}

bool is_cased(char32_t character) {
  const utf8proc_category_t category = category_of(character);
  return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT;
}

// `text` without the spaces, plus sign and underscores that Python allows in a number.
std::string bare_number(std::string_view text) {
  text = trim_left(trim_right(text));
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  std::string digits;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const bool separator = text[at] == '_' && at > 0 && at + 1 < text.size() && text[at - 1] != '_';
    if (!separator) digits += text[at];
  }
  return digits;
}

}  // namespace

char32_t pop_front(std::string_view& text) {
  const auto lead = static_cast<unsigned char>(text.front());
  const std::size_t size = lead < 0xC0 ? 1 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  char32_t character = size == 1 ? lead : lead & (0x7F >> size);
  const std::string_view bytes = text.substr(0, size);
  for (const char byte : bytes.substr(1)) character = character << 6 | (byte & 0x3F);
  text.remove_prefix(bytes.size());
  return character;
}

char32_t pop_back(std::string_view& text) {
  std::size_t at = text.size() - 1;
  while (at > 0 && is_continuation(text[at])) --at;
  std::string_view last = text.substr(at);
  text.remove_suffix(last.size());
  return pop_front(last);
}

std::string_view take_front(std::string_view& text) {
  const std::string_view whole = text;
  pop_front(text);
  return whole.substr(0, whole.size() - text.size());
}

std::string_view take_back(std::string_view& text) {
  const std::string_view whole = text;
  pop_back(text);
  return whole.substr(text.size());
}

std::string encode(char32_t character) {
  std::string text;
  append_utf8(text, character);
  return text;
}

std::size_t count_characters(std::string_view text) {
  return text.size() - std::count_if(text.begin(), text.end(), is_continuation);
}

std::size_t byte_offset(std::string_view text, std::size_t index) {
  std::string_view rest = text;
  for (; index > 0 && !rest.empty(); --index) pop_front(rest);
  return text.size() - rest.size();
}

bool is_space(char32_t character) {
  if (character < 0x80) {
    return (character >= '\t' && character <= '\r') || (character >= 0x1C && character <= ' ');
  }
  const utf8proc_category_t category = category_of(character);
  return character == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool is_digit(char32_t character) { return category_of(character) == UTF8PROC_CATEGORY_ND; }

bool is_letter(char32_t character) {
  const utf8proc_category_t category = category_of(character);
  return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO;
}

bool is_printable(char32_t character) {
  const utf8proc_category_t category = category_of(character);
  return character == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

std::string_view trim_left(std::string_view text) {
  for (std::string_view rest = text; !rest.empty() && is_space(pop_front(rest));) text = rest;
  return text;
}

std::string_view trim_right(std::string_view text) {
  for (std::string_view rest = text; !rest.empty() && is_space(pop_back(rest));) text = rest;
  return text;
}

std::string change_case(std::string_view text, Case wanted) {
  std::string result;
  bool after_cased = false;
  while (!text.empty()) {
    const char32_t character = pop_front(text);
    const auto code = static_cast<utf8proc_int32_t>(character);
    std::string_view next = text;
    if (wanted == Case::kUpper) {
      result += character == U'ß' ? "SS" : encode(utf8proc_toupper(code));
    } else if (wanted == Case::kTitle ? !after_cased
                                      : wanted == Case::kCapitalized && result.empty()) {
      result += character == U'ß' ? "Ss" : encode(utf8proc_totitle(code));
    } else if (character == U'Σ' && after_cased && (next.empty() || !is_cased(pop_front(next)))) {
      result += "ς";
    } else {
      result += character == U'İ' ? "i\u0307" : encode(utf8proc_tolower(code));
    }
    after_cased = is_cased(character);
  }
  return result;
}

std::size_t find_text(std::string_view text, std::string_view part, Budget& budget) {
  if (part.empty()) return 0;
  for (std::size_t at = text.find(part[0]); at != kNotFound; at = text.find(part[0], at + 1)) {
    budget.spend_bytes(part.size());
    if (text.substr(at).starts_with(part)) return at;
  }
  return kNotFound;
}

std::size_t find_last_text(std::string_view text, std::string_view part, Budget& budget) {
  if (part.empty()) return text.size();
  for (std::size_t at = text.size(); at-- > 0;) {
    if (text[at] != part[0]) continue;
    budget.spend_bytes(part.size());
    if (text.substr(at).starts_with(part)) return at;
  }
  return kNotFound;
}

MarkedText replace_text(const MarkedText& whole, std::string_view from, const MarkedText& to,
                        std::int64_t count, Budget& budget) {
  std::string_view text = whole.text();
  MarkedText result;
  for (std::int64_t done = 0; done != count; ++done) {
    std::size_t at = find_text(text, from, budget);
    // The empty string occurs once between any two characters.
    if (from.empty() && done > 0) at = text.empty() ? kNotFound : byte_offset(text, 1);
    if (at == kNotFound) break;
    budget.spend_steps(1);
    append(result, whole.part(text.substr(0, at)));
    append(result, to);
    text.remove_prefix(at + from.size());
  }
  append(result, whole.part(text));
  return result;
}

MarkedText escape_html(const MarkedText& marked) {
  constexpr std::string_view kSpecial = "&<>'\"";
  constexpr const char* kEntities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  MarkedText result;
  std::string_view rest = marked.text();
  for (std::size_t at = rest.find_first_of(kSpecial); at != kNotFound;
       at = rest.find_first_of(kSpecial)) {
    result.append(marked, rest.substr(0, at));
    append(result, {kEntities[kSpecial.find(rest[at])], marked.origin_of(rest.substr(at, 1))});
    rest.remove_prefix(at + 1);
  }
  result.append(marked, rest);
  return result;
}

std::optional<std::int64_t> parse_integer(std::string_view text, int base) {
  const std::string digits = bare_number(text);
  const char* end = digits.data() + digits.size();
  std::int64_t value = 0;
  const auto [stop, error] = std::from_chars(digits.data(), end, value, base);
  if (stop != end || error == std::errc::invalid_argument) return std::nullopt;
  if (error != std::errc()) fail("an integer is over the limit of 64 bits");
  return value;
}

std::optional<double> parse_real(std::string_view text) {
  // Apple's library has no from_chars for floats, and strtod follows the process's locale.
  std::istringstream stream(bare_number(text));
  stream.imbue(std::locale::classic());
  double value = 0;
  if (text.find_first_of("xX") != kNotFound || !(stream >> value) || !stream.eof()) return {};
  return value;
}

void append(std::string& text, std::string_view more) {
  check_size(text.size() + more.size());
  text += more;
}

void append(MarkedText& text, const MarkedText& more) {
  check_size(text.size() + more.size());
  text.append(more);
}

}  // namespace pd::jinja
