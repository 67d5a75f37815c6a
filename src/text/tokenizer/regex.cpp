#include "text/tokenizer/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <new>
#include <string>

#include "text/tokenizer/refusals.h"
#include "text/tokenizer/unicode.h"

namespace pd::bpe {
namespace {

template <class T>
std::unique_ptr<T, void (*)(T*)> own(T* created, void (*destroy)(T*)) {
  if (!created) throw std::bad_alloc();
  return {created, destroy};
}

std::string message_of(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

[[noreturn]] void refuse_syntax(std::string_view syntax) {
  unsupported(fmt::format("the syntax {} in a Split pattern", excerpt(syntax)));
}

// Translates the escape that `rest` starts with, and removes it.
std::string_view take_escape(std::string_view& rest) {
  const char name = rest.size() > 1 ? rest[1] : '\0';
  const bool is_property = name == 'p' || name == 'P';
  const std::size_t closing = is_property || name == 'x' ? rest.find('}') : 1;
  const std::string_view escape = rest.substr(0, std::min(closing, rest.size()) + 1);
  rest.remove_prefix(escape.size());

  // PCRE2's own \s also matches U+180E, which Unicode no longer counts as a space.
  if (name == 's') return R"(\p{White_Space})";
  if (name == 'S') return R"(\P{White_Space})";
  const bool braced = escape.size() > 4 && escape[2] == '{';
  const bool is_category = is_property && braced && escape.size() <= 6;  // Scripts differ.
  constexpr std::string_view kAlike = R"(dDfnrt !"#$%&'()*+,-./:;<=>?@[\]^_`{|}~)";
  if (is_category || (name == 'x' && braced) || kAlike.find(name) != kAlike.npos) return escape;
  refuse_syntax(escape);
}

bool opens_plain_group(std::string_view rest) {
  constexpr std::array kGroups = {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"};
  return std::ranges::any_of(kGroups, [&](const char* group) { return rest.starts_with(group); });
}

std::string translate(std::string_view rest) {
  std::string pattern;
  bool in_class = false;
  while (!rest.empty()) {
    if (rest[0] == '\\') {
      pattern += take_escape(rest);
      continue;
    }
    // Oniguruma nests and intersects classes, has other flags, and reads {n,m}+ as two repeats.
    const bool differs = in_class ? rest[0] == '[' || rest.starts_with("&&")
                                  : rest.starts_with("}+") || rest.starts_with("(*") ||
                                        (rest.starts_with("(?") && !opens_plain_group(rest));
    if (differs) refuse_syntax(rest.substr(0, 4));
    in_class = in_class ? rest[0] != ']' : rest[0] == '[';
    pattern += rest[0];
    rest.remove_prefix(1);
  }
  return pattern;
}

}  // namespace

std::string literal_pattern(std::string_view text) {
  constexpr std::string_view kSyntax = R"($()*+.?[\]^{|})";
  std::string pattern;
  for (const char byte : text) {
    if (kSyntax.find(byte) != kSyntax.npos) pattern += '\\';
    pattern += byte;
  }
  return pattern;
}

Regex::Regex(std::string_view pattern) {
  const std::string translated = translate(pattern);
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code =
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(translated.data()), translated.size(),
                    PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error, &offset, nullptr);
  if (!code) {
    malformed(fmt::format("the pattern {} is wrong ({})", excerpt(pattern), message_of(error)));
  }
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // Where this fails, matching is interpreted.
  code_ = own(code, pcre2_code_free);
}

void Regex::split(std::string_view text,
                  const std::function<void(std::string_view, bool)>& visit) const {
  const auto data = own(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const auto context = own(pcre2_match_context_create(nullptr), pcre2_match_context_free);
  // A sound pattern may back out of a run as long as the text, a few times over.
  const std::size_t steps = 10'000'000 + 16 * text.size();
  pcre2_set_match_limit(context.get(), std::min<std::size_t>(steps, UINT32_MAX));
  pcre2_set_heap_limit(context.get(), 1 << 20);  // KiB
  const auto match = [&](std::size_t from, std::uint32_t options) {
    // Without the flag, each call would check the rest of the text again.
    return pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                       options | PCRE2_NO_UTF_CHECK, data.get(), context.get());
  };

  std::size_t done = 0;
  for (std::size_t from = 0; from < text.size();) {
    int status = match(from, 0);
    // A repeated group can outgrow the JIT's small stack; the interpreter uses the heap.
    if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = match(from, PCRE2_NO_JIT);
    if (status == PCRE2_ERROR_NOMATCH) break;
    if (status < 0) {
      fail("the tokenizer's Split pattern cannot cope with this text ({}); shorten its longest run",
           message_of(status));
    }
    const PCRE2_SIZE* const bounds = pcre2_get_ovector_pointer(data.get());
    const std::size_t begin = bounds[0];
    const std::size_t end = bounds[1];
    if (begin > done) visit(text.substr(done, begin - done), false);
    if (end > begin) visit(text.substr(begin, end - begin), true);
    from = done = end;
    if (begin == end && end < text.size()) from += character_at(text, end).length;
  }
  if (done < text.size()) visit(text.substr(done), false);
}

}  // namespace pd::bpe
