#include "text/tokenizer/added_tokens.h"

#include <algorithm>
#include <span>

#include "text/tokenizer/unicode.h"

namespace pd::bpe {
namespace {

// The \w of `tokenizers`, joiners and enclosed letters included. PCRE2 has the same version of
// Unicode as it has, while utf8proc's is newer.
constexpr std::string_view kWordCharacter =
    R"([\p{L}\p{M}\p{Nd}\p{Nl}\p{Pc}\x{200C}\x{200D}\x{24B6}-\x{24E9})"
    R"(\x{1F130}-\x{1F149}\x{1F150}-\x{1F169}\x{1F170}-\x{1F189}])";

std::size_t skip_spaces_back(std::string_view text, std::size_t at, std::size_t limit) {
  while (at > limit) {
    const auto [code, length] = character_before(text, at);
    if (!is_white_space(code)) break;
    at -= length;
  }
  return at;
}

std::size_t skip_spaces(std::string_view text, std::size_t at) {
  while (at < text.size()) {
    const auto [code, length] = character_at(text, at);
    if (!is_white_space(code)) break;
    at += length;
  }
  return at;
}

}  // namespace

AddedTokenFinder::AddedTokenFinder(std::vector<AddedToken> tokens)
    : tokens_(std::move(tokens)), word_character_(kWordCharacter) {
  std::erase_if(tokens_, [](const AddedToken& token) { return token.content.empty(); });
  std::ranges::stable_sort(tokens_, {}, &AddedToken::content);
  for (const AddedToken& token : tokens_) {
    first_bytes_.set(static_cast<unsigned char>(token.content[0]));
  }
}

void AddedTokenFinder::split(const MarkedText& marked, std::span<const Origin> spellers,
                             std::vector<Token>& ids,
                             const std::function<void(std::string_view, bool)>& visit) const {
  const std::string_view text = marked.text();
  std::size_t done = 0;
  for (std::size_t at = 0; at < text.size();) {
    const bool may_start = first_bytes_[static_cast<unsigned char>(text[at])];
    const AddedToken* token = may_start ? longest_at(marked, at, spellers) : nullptr;
    if (!token) {
      ++at;
      continue;
    }
    std::size_t begin = at;
    at += token->content.size();
    if (token->single_word && touches_word(text, begin, at)) continue;
    if (token->lstrip) begin = skip_spaces_back(text, begin, done);
    if (begin > done) visit(text.substr(done, begin - done), done == 0);
    ids.push_back(token->id);
    // As in `tokenizers`, the search goes on inside swallowed white space.
    done = token->rstrip ? skip_spaces(text, std::max(at, done)) : at;
  }
  if (done < text.size()) visit(text.substr(done), done == 0);
}

bool AddedTokenFinder::touches_word(std::string_view text, std::size_t begin,
                                    std::size_t end) const {
  const std::size_t before = begin > 0 ? character_before(text, begin).length : 0;
  const std::size_t after = end < text.size() ? character_at(text, end).length : 0;
  bool found = false;
  for (const auto neighbour : {text.substr(begin - before, before), text.substr(end, after)}) {
    word_character_.split(neighbour, [&](std::string_view, bool is_match) { found |= is_match; });
  }
  return found;
}

const AddedTokenFinder::AddedToken* AddedTokenFinder::longest_at(
    const MarkedText& marked, std::size_t start, std::span<const Origin> spellers) const {
  const std::string_view text = std::string_view(marked.text()).substr(start);
  const AddedToken* longest = nullptr;
  std::span<const AddedToken> candidates = tokens_;  // They start with the text's first `at` bytes.
  for (std::size_t at = 0; at < text.size() && !candidates.empty(); ++at) {
    const auto byte_of = [at](const AddedToken& token) {
      return at < token.content.size() ? static_cast<unsigned char>(token.content[at]) : -1;
    };
    const int byte = static_cast<unsigned char>(text[at]);
    const auto same = std::ranges::equal_range(candidates, byte, {}, byte_of);
    candidates = {same.begin(), same.end()};
    if (candidates.empty() || candidates[0].content.size() != at + 1) continue;
    if (may_spell(spellers, marked.origin_of(text.substr(0, at + 1)), candidates[0].id)) {
      longest = candidates.data();
    }
  }
  return longest;
}

}  // namespace pd::bpe
