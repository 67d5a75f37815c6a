#include "text/tokenizer/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/utf8.h"

namespace pd::bpe {
namespace {

struct CodeRange {
  char32_t first;
  char32_t last;
};

// Characters newer than Unicode 9 that utf8proc would reorder, compose or decompose.
constexpr auto kNewerThanNfc = std::to_array<CodeRange>(
    {{0x07FD, 0x07FD},   {0x0897, 0x089F},   {0x08CA, 0x08D3},   {0x09FE, 0x09FE},
     {0x0C3C, 0x0C3C},   {0x0D3B, 0x0D3C},   {0x0EBA, 0x0EBA},   {0x1715, 0x1715},
     {0x1ABF, 0x1AFF},   {0x1DF6, 0x1DFA},   {0xA82C, 0xA82C},   {0x105C0, 0x105FF},
     {0x10D00, 0x10D8F}, {0x10E80, 0x10FAF}, {0x11070, 0x11070}, {0x1133B, 0x1133B},
     {0x11380, 0x113FF}, {0x1145E, 0x1145E}, {0x11800, 0x1184F}, {0x11900, 0x11AAF},
     {0x11D00, 0x11F5F}, {0x16100, 0x1613F}, {0x16D40, 0x16D7F}, {0x16FF0, 0x16FF1},
     {0x1E030, 0x1E7FF}});

bool is_newer_than_nfc(char32_t code) {
  const auto range = std::ranges::lower_bound(kNewerThanNfc, code, {}, &CodeRange::last);
  return range != kNewerThanNfc.end() && range->first <= code;
}

utf8proc_category_t category_of(char32_t code) {
  return utf8proc_category(static_cast<utf8proc_int32_t>(code));
}

int combining_class(utf8proc_int32_t code) { return utf8proc_get_property(code)->combining_class; }

void decompose(char32_t code, std::vector<utf8proc_int32_t>& codes) {
  std::array<utf8proc_int32_t, 4> parts{};  // No canonical decomposition is longer.
  const auto count = utf8proc_decompose_char(static_cast<utf8proc_int32_t>(code), parts.data(),
                                             parts.size(), UTF8PROC_DECOMPOSE, nullptr);
  codes.insert(codes.end(), parts.begin(), parts.begin() + count);
}

// Moves decomposed `codes` to the end of `text`. The marks are sorted here because utf8proc's own
// sort takes quadratic time on a long run of them.
void compose(std::vector<utf8proc_int32_t>& codes, std::string& text) {
  for (auto run = codes.begin(); run != codes.end();) {
    const auto end = std::find_if_not(run + 1, codes.end(), combining_class);
    if (end - run > 1) std::ranges::stable_sort(run, end, {}, combining_class);
    run = end;
  }
  codes.resize(
      utf8proc_normalize_utf32(codes.data(), std::ssize(codes),
                               static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE)));
  for (const utf8proc_int32_t code : codes) append_utf8(text, code);
  codes.clear();
}

}  // namespace

Character character_at(std::string_view text, std::size_t at) {
  const auto lead = static_cast<unsigned char>(text[at]);
  if (lead < 0x80) return {lead, 1};
  const std::size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  char32_t code = lead & (0x7F >> length);
  for (std::size_t i = 1; i < length; ++i) code = code << 6 | (text[at + i] & 0x3F);
  return {code, length};
}

Character character_before(std::string_view text, std::size_t at) {
  --at;
  while ((text[at] & 0xC0) == 0x80) --at;
  return character_at(text, at);
}

bool is_white_space(char32_t code) {
  if ((code >= '\t' && code <= '\r') || code == 0x85) return true;
  const auto category = category_of(code);
  return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

bool is_number(char32_t code) {
  const auto category = category_of(code);
  return category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO;
}

std::string to_nfc(std::string_view text) {
  // Nothing below U+0300 changes.
  const auto is_plain = [](unsigned char byte) { return byte < 0xCC; };
  if (std::ranges::all_of(text, is_plain)) return std::string(text);

  std::string result;
  std::vector<utf8proc_int32_t> codes;
  for (std::size_t at = 0; at < text.size();) {
    const auto [code, length] = character_at(text, at);
    const bool newer = is_newer_than_nfc(code);
    if (newer || code < 0x80) compose(codes, result);
    if (newer) {
      result += text.substr(at, length);
    } else {
      decompose(code, codes);
    }
    at += length;
  }
  compose(codes, result);
  return result;
}

}  // namespace pd::bpe
