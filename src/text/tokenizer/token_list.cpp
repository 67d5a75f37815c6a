#include "text/tokenizer/token_list.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/utf8.h"
#include "text/tokenizer/refusals.h"
#include "text/tokenizer/splittings.h"

namespace pd {
namespace {

using bpe::excerpt;
using bpe::malformed;
using Description = TokenizerDescription;
using Kind = TokenList::Kind;

constexpr const char* kMark = "▁";

// SentencePiece calls these user-defined, and a converter that misses that leaves them normal.
constexpr auto kGemmaMarkers = std::to_array<std::string_view>(
    {"<end_of_turn>", "<eos>", "<start_of_turn>", "<turn|>", "<|turn>"});

bool is_control(const TokenList& list, Token id, Kind kind) {
  if (kind == Kind::kControl || kind == Kind::kUnknown) return true;
  const std::string_view token = list.tokens[id];
  if (kind == Kind::kUserDefined || token.size() <= 2 || !token.starts_with('<') ||
      !token.ends_with('>')) {
    return false;
  }
  // Converters have been known to leave BOS and EOS among the normal tokens.
  return id == list.eos || id == list.bos ||
         (list.model != "gpt2" && std::ranges::count(kGemmaMarkers, token) > 0);
}

void describe_tokens(const TokenList& list, Description& description) {
  const std::size_t count = list.tokens.size();
  if (count > Description::kMaxTokens) {
    malformed(fmt::format("the vocabulary has over {} tokens", Description::kMaxTokens));
  }
  if (!list.kinds.empty() && list.kinds.size() != count) {
    malformed(fmt::format("there are {} tokens but {} types", count, list.kinds.size()));
  }
  description.vocabulary.reserve(count);
  for (Token id = 0; id < count; ++id) {
    const std::string_view token = list.tokens[id];
    const Kind kind = list.kinds.empty() ? Kind::kNormal : list.kinds[id];
    if (valid_utf8_prefix(token) < token.size()) {
      malformed(fmt::format("token {} is not valid UTF-8", id));
    }
    const bool special = is_control(list, id, kind);
    if (special || kind == Kind::kUserDefined) {
      description.added_tokens.push_back({id, std::string(token), special});
    }
    description.vocabulary.emplace_back(kind == Kind::kUnused ? "" : token);
  }
}

// Phi-3's tokenizer.json has its markers swallow the white space after them. GGUF has no key for
// that, so llama.cpp goes by the model's name.
void strip_after_phi3_markers(const TokenList& list, Description& description) {
  const std::string name = lower_case(list.name);
  if (name.find("phi-3") == name.npos && name.find("phi3") == name.npos) return;
  for (Description::AddedToken& token : description.added_tokens) {
    token.rstrip =
        token.content != "<unk>" && token.content != "<s>" && token.content != "<|endoftext|>";
  }
}

void describe_scores(const TokenList& list, Description& description) {
  description.scores = list.scores;
  if (list.scores.empty()) description.scores.resize(list.tokens.size());
  if (std::ranges::any_of(list.scores, [](float score) { return std::isnan(score); })) {
    malformed("a token's score is not a number");
  }
}

void describe_merges(const TokenList& list, Description& description) {
  if (list.merges.empty() && std::ranges::count(list.kinds, Kind::kNormal) > 256) {
    malformed("the tokenizer has no merges");
  }
  description.merges.reserve(list.merges.size());
  for (const std::string_view merge : list.merges) {
    const std::size_t space = merge.find(' ', 1);
    if (space == merge.npos) malformed(fmt::format("the merge {} is not a pair", excerpt(merge)));
    description.merges.emplace_back(merge.substr(0, space), merge.substr(space + 1));
  }
}

// Tokens that are spelled as SentencePiece spells them.
void describe_pieces(const TokenList& list, bool add_space_prefix, Description& description) {
  description.byte_fallback = true;
  if (list.unknown && *list.unknown < list.tokens.size() &&
      !description.vocabulary[*list.unknown].empty()) {
    description.unknown = list.tokens[*list.unknown];
  }
  description.decoding = {.byte_fallback = true, .mark = kMark};
  if (list.nfc.value_or(false)) description.normalizers.emplace_back(Description::Nfc{});
  if (add_space_prefix) {
    description.normalizers.emplace_back(Description::Prepend{kMark});
    description.decoding.opening = Description::Decoding::Opening::kDropSpace;
  }
  description.normalizers.emplace_back(Description::Replace{" ", kMark});
}

void describe_byte_level(const TokenList& list, const bpe::Splitting& splitting,
                         Description& description) {
  describe_merges(list, description);
  description.ignore_merges = splitting.ignore_merges;
  description.decoding.byte_level = true;
  if (list.nfc.value_or(splitting.nfc)) description.normalizers.emplace_back(Description::Nfc{});
  auto& steps = description.pre_tokenizers;
  for (const std::string_view pattern : splitting.patterns) {
    if (!pattern.empty()) steps.emplace_back(Description::Split{std::string(pattern)});
  }
  if (splitting.single_digits) steps.emplace_back(Description::Digits{});
  steps.emplace_back(Description::ByteLevel{.gpt2_split = splitting.gpt2_split});
}

}  // namespace

bool adds_bos(const TokenList& list) {
  if (!list.bos) return false;
  if (list.model == "gemma4") return true;  // It needs one, though its first conversions say not.
  const bpe::Splitting* splitting = bpe::find_splitting(list.pre);
  return list.add_bos.value_or(list.model == "llama" || (splitting && splitting->add_bos));
}

TokenizerDescription describe(const TokenList& list) {
  if (list.model != "llama" && list.model != "gemma4" && list.model != "gpt2") {
    bpe::unsupported("the tokenizer model " + excerpt(list.model));
  }
  Description description;
  describe_tokens(list, description);
  strip_after_phi3_markers(list, description);
  if (list.model == "llama") {
    describe_scores(list, description);
    describe_pieces(list, list.add_space_prefix.value_or(true), description);
  } else if (list.model == "gemma4") {
    describe_merges(list, description);
    describe_pieces(list, false, description);
    description.pre_tokenizers.emplace_back(Description::Split{R"(\n+)"});
  } else {
    describe_byte_level(list, bpe::splitting_of(list.pre), description);
  }
  if (list.bos && adds_bos(list)) description.prefix = {*list.bos};
  if (list.eos && list.add_eos.value_or(false)) description.suffix = {*list.eos};
  description.eos = list.eos;
  return description;
}

}  // namespace pd
