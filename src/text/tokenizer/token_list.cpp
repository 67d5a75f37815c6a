#include "text/tokenizer/token_list.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/utf8.h"
#include "text/tokenizer/refusals.h"

namespace pd {
namespace {

using bpe::excerpt;
using bpe::malformed;
using Description = TokenizerDescription;
using Kind = TokenList::Kind;

constexpr const char* kMark = "▁";

constexpr std::string_view kLlama3Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwenWords =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kTekkenWords =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

// What a `pre` name stands for. The steps run in the order of the fields.
struct Splitting {
  std::array<std::string_view, 4> names;
  bool nfc = false;
  std::array<std::string_view, 4> patterns;
  bool single_digits = false;
  bool gpt2_split = false;
  bool ignore_merges = false;
  bool add_bos = false;
};

constexpr std::array kSplittings = {
    Splitting{.names = {"gpt-2"}, .gpt2_split = true},
    Splitting{
        .names = {"smollm", "starcoder", "refact"}, .single_digits = true, .gpt2_split = true},
    Splitting{.names = {"llama-bpe", "llama3", "llama-v3", "falcon3"},
              .patterns = {kLlama3Words},
              .ignore_merges = true,
              .add_bos = true},
    Splitting{.names = {"smaug-bpe", "dbrx"}, .patterns = {kLlama3Words}},
    Splitting{.names = {"qwen2", "deepseek-r1-qwen"}, .nfc = true, .patterns = {kQwenWords}},
    Splitting{
        .names = {"tekken"}, .patterns = {kTekkenWords}, .ignore_merges = true, .add_bos = true},
    Splitting{.names = {"deepseek-coder"},
              .patterns = {R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)",
                           "[\u4E00-\u9FA5\u0800-\u4E00\uAC00-\uD7FF]+"},
              .single_digits = true},
};

const Splitting& splitting_of(std::string_view pre) {
  std::vector<std::string_view> known;
  for (const Splitting& splitting : kSplittings) {
    for (const std::string_view name : splitting.names) {
      if (name.empty()) continue;
      if (name == pre) return splitting;
      known.push_back(name);
    }
  }
  if (pre.empty() || pre == "default") {
    fail(
        "the tokenizer names no pre-tokenizer, as in files from before May 2024; "
        "get a newer conversion");
  }
  fail(
      "the pre-tokenizer {} is not supported; use the model's safetensors release, or a model "
      "with one of {}",
      excerpt(pre), fmt::join(known, ", "));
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
    // Converters have been known to leave BOS and EOS among the normal tokens.
    const bool special = kind == Kind::kControl || kind == Kind::kUnknown ||
                         (kind != Kind::kUserDefined && (id == list.eos || id == list.bos) &&
                          token.size() > 2 && token.starts_with('<') && token.ends_with('>'));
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

void describe_sentencepiece(const TokenList& list, Description& description) {
  description.scores = list.scores;
  if (list.scores.empty()) description.scores.resize(list.tokens.size());
  if (std::ranges::any_of(list.scores, [](float score) { return std::isnan(score); })) {
    malformed("a token's score is not a number");
  }
  description.byte_fallback = true;
  if (list.unknown && *list.unknown < list.tokens.size() &&
      !description.vocabulary[*list.unknown].empty()) {
    description.unknown = list.tokens[*list.unknown];
  }
  description.decoding = {.byte_fallback = true, .mark = kMark};
  if (list.nfc.value_or(false)) description.normalizers.emplace_back(Description::Nfc{});
  if (list.add_space_prefix.value_or(true)) {
    description.normalizers.emplace_back(Description::Prepend{kMark});
    description.decoding.opening = Description::Decoding::Opening::kDropSpace;
  }
  description.normalizers.emplace_back(Description::Replace{" ", kMark});
}

void describe_byte_level(const TokenList& list, const Splitting& splitting,
                         Description& description) {
  if (list.merges.empty() && std::ranges::count(list.kinds, Kind::kNormal) > 256) {
    malformed("the tokenizer has no merges");
  }
  description.merges.reserve(list.merges.size());
  for (const std::string_view merge : list.merges) {
    const std::size_t space = merge.find(' ', 1);
    if (space == merge.npos) malformed(fmt::format("the merge {} is not a pair", excerpt(merge)));
    description.merges.emplace_back(merge.substr(0, space), merge.substr(space + 1));
  }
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
  const auto asks_for_it = [&](const Splitting& splitting) {
    return splitting.add_bos && !list.pre.empty() &&
           std::ranges::count(splitting.names, list.pre) > 0;
  };
  return list.bos && list.add_bos.value_or(list.model == "llama" ||
                                           std::ranges::any_of(kSplittings, asks_for_it));
}

TokenizerDescription describe(const TokenList& list) {
  if (list.model != "llama" && list.model != "gpt2") {
    bpe::unsupported("the tokenizer model " + excerpt(list.model));
  }
  Description description;
  describe_tokens(list, description);
  strip_after_phi3_markers(list, description);
  if (list.model == "llama") {
    describe_sentencepiece(list, description);
  } else {
    describe_byte_level(list, splitting_of(list.pre), description);
  }
  if (list.bos && adds_bos(list)) description.prefix = {*list.bos};
  if (list.eos && list.add_eos.value_or(false)) description.suffix = {*list.eos};
  description.eos = list.eos;
  return description;
}

}  // namespace pd
