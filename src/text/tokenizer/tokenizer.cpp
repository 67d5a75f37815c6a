#include "text/tokenizer/tokenizer.h"

#include <algorithm>
#include <unordered_map>

#include "base/utf8.h"
#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/byte_alphabet.h"
#include "text/tokenizer/description.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/pre_tokenizer.h"
#include "text/tokenizer/refusals.h"
#include "text/tokenizer/tokenizer_json.h"

namespace pd {
namespace {

using AddedToken = TokenizerDescription::AddedToken;
using Opening = TokenizerDescription::Decoding::Opening;

// However the steps lengthen such a text, a word's positions fit an int.
constexpr std::size_t kMaxTextBytes = std::size_t{32} << 20;

// The added tokens that are looked for before, or after, normalizing.
std::vector<AddedToken> tokens_to_find(const TokenizerDescription& description, bool normalized,
                                       const bpe::Normalizer& normalizer) {
  std::vector<AddedToken> tokens;
  for (AddedToken token : description.added_tokens) {
    if (token.normalized != normalized) continue;
    if (normalized) token.content = normalizer.apply(token.content);
    tokens.push_back(std::move(token));
  }
  return tokens;
}

struct OverLimit {};

// Merging takes 40 bytes of memory for each of a word's, so a huge word is counted in slices first.
// A cut changes the count by a token or so, and each slice is forgiven far more than that.
bool exceeds(const bpe::Merger& merger, std::string_view word, std::size_t room) {
  constexpr std::size_t kSliceBytes = 1 << 16;
  constexpr std::size_t kForgiven = 16;
  if (word.size() <= std::max(room, kSliceBytes)) return false;
  std::vector<Token> tokens;
  for (; !word.empty() && tokens.size() <= room; room += kForgiven) {
    const std::size_t size = valid_utf8_prefix(word.substr(0, kSliceBytes));
    merger.encode(word.substr(0, size), {}, tokens);
    word.remove_prefix(size);
  }
  return tokens.size() > room;
}

}  // namespace

struct Tokenizer::Parts {
  explicit Parts(TokenizerDescription description)
      : normalizer(description.normalizers),
        raw_finder(tokens_to_find(description, false, normalizer)),
        normalized_finder(tokens_to_find(description, true, normalizer)),
        pre_tokenizer(description.pre_tokenizers),
        merger(bpe::Vocabulary(std::move(description.vocabulary)), description),
        prefix(std::move(description.prefix)),
        suffix(std::move(description.suffix)),
        eos(description.eos),
        decoding(std::move(description.decoding)),
        size(merger.vocabulary().size()) {
    for (AddedToken& token : description.added_tokens) {
      check_id(token.id, TokenizerDescription::kMaxTokens);
      size = std::max(size, token.id + 1);
      // It prints in the form that it matches, so the space that it may swallow comes back.
      if (token.normalized) token.content = normalizer.apply(token.content);
      added[token.id] = token;
    }
    if (size == 0) bpe::malformed("the vocabulary is empty");
    for (const Token token : prefix) check_id(token, size);
    for (const Token token : suffix) check_id(token, size);
    if (eos) check_id(*eos, size);
  }

  static void check_id(Token token, int limit) {
    if (token < 0 || token >= limit) {
      bpe::malformed(fmt::format("the token id {} is outside 0 to {}", token, limit - 1));
    }
  }

  std::string_view spelling(Token token) const {
    const auto found = added.find(token);
    return found != added.end() ? found->second.content : merger.vocabulary().spelling(token);
  }

  bpe::Normalizer normalizer;
  bpe::AddedTokenFinder raw_finder;
  bpe::AddedTokenFinder normalized_finder;
  bpe::PreTokenizer pre_tokenizer;
  bpe::Merger merger;
  std::vector<Token> prefix;
  std::vector<Token> suffix;
  std::optional<Token> eos;
  TokenizerDescription::Decoding decoding;
  std::unordered_map<Token, AddedToken> added;
  int size;
};

Tokenizer::Tokenizer(TokenizerDescription description)
    : parts_(std::make_shared<const Parts>(std::move(description))) {}

Tokenizer Tokenizer::load(const std::filesystem::path& folder) {
  TokenizerDescription description = read_tokenizer_json(folder);
  try {
    return Tokenizer(std::move(description));
  } catch (const Error& error) {
    fail("{}: {}", (folder / "tokenizer.json").string(), error.what());
  }
}

Tokenizer Tokenizer::bytes() {
  TokenizerDescription description;
  for (int byte = 0; byte < 256; ++byte) {
    description.vocabulary.push_back(
        bpe::to_byte_alphabet(std::string(1, static_cast<char>(byte))));
  }
  description.pre_tokenizers.emplace_back(TokenizerDescription::ByteLevel{});
  description.decoding.byte_level = true;
  return Tokenizer(std::move(description));
}

std::vector<Token> Tokenizer::encode(std::string_view text, bool add_special) const {
  return encode({std::string(text), Origin::kTemplate}, {.add_special = add_special}).ids;
}

Encoded Tokenizer::encode(const MarkedText& text, const EncodeRules& rules) const {
  if (text.size() > kMaxTextBytes) {
    fail("the text is over the tokenizer's limit of {} MiB; shorten it", kMaxTextBytes >> 20);
  }
  if (const std::size_t valid = valid_utf8_prefix(text.text()); valid < text.size()) {
    fail("the text is not valid UTF-8 at byte {}; convert it to UTF-8", valid);
  }
  const Parts& parts = *parts_;
  Encoded encoded;
  std::vector<Token>& ids = encoded.ids;
  const bpe::PreTokenizer::Visit merge = [&](std::string_view word) {
    if (ids.size() > rules.limit || exceeds(parts.merger, word, rules.limit - ids.size())) {
      throw OverLimit();
    }
    encoded.dropped += parts.merger.encode(word, rules.spellers, ids);
  };
  const auto between_raw_tokens = [&](std::string_view raw, bool raw_is_first) {
    const MarkedText normalized = parts.normalizer.apply(text.part(raw));
    parts.normalized_finder.split(
        normalized, rules.spellers, ids, [&](std::string_view plain, bool is_first) {
          parts.pre_tokenizer.split(plain, raw_is_first && is_first, merge);
        });
  };

  if (rules.add_special) ids = parts.prefix;
  try {
    parts.raw_finder.split(text, rules.spellers, ids, between_raw_tokens);
  } catch (const OverLimit&) {
    return {.over_limit = true};
  }
  if (rules.add_special) ids.insert(ids.end(), parts.suffix.begin(), parts.suffix.end());
  if (ids.size() > rules.limit) return {.over_limit = true};
  return encoded;
}

int Tokenizer::size() const { return parts_->size; }

std::optional<Token> Tokenizer::eos() const { return parts_->eos; }

bool Tokenizer::is_special(Token token) const {
  const auto found = parts_->added.find(token);
  return found != parts_->added.end() && found->second.special;
}

std::vector<Token> Tokenizer::added_tokens() const {
  std::vector<Token> ids;
  ids.reserve(parts_->added.size());
  for (const auto& [id, token] : parts_->added) ids.push_back(id);
  std::ranges::sort(ids);
  return ids;
}

std::string Tokenizer::token_bytes(Token token, bool opens_text) const {
  const auto& decoding = parts_->decoding;
  const Opening opening = opens_text ? decoding.opening : Opening::kKeep;
  std::string bytes(parts_->spelling(token));
  if (decoding.byte_level) return bpe::from_byte_alphabet(bytes).value_or(bytes);
  if (!decoding.mark.empty()) {
    bytes = bpe::replace_all(bytes, decoding.mark, opening == Opening::kDropMarks ? "" : " ");
  }
  if (const auto byte = decoding.byte_fallback ? bpe::from_byte_token(bytes) : std::nullopt) {
    bytes.assign(1, *byte);
  }
  if (decoding.spaced && !bytes.empty()) bytes.insert(0, 1, ' ');
  if (opening == Opening::kDropSpace && bytes.starts_with(' ')) bytes.erase(0, 1);
  return bytes;
}

bool Tokenizer::has_byte_fallback() const { return parts_->decoding.byte_fallback; }

}  // namespace pd
