#include "text/tokenizer/pre_tokenizer.h"

#include <string>
#include <utility>

#include "text/tokenizer/byte_alphabet.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/refusals.h"
#include "text/tokenizer/unicode.h"

namespace pd::bpe {
namespace {

using Split = TokenizerDescription::Split;
using Digits = TokenizerDescription::Digits;
using Metaspace = TokenizerDescription::Metaspace;
using ByteLevel = TokenizerDescription::ByteLevel;
using Visit = PreTokenizer::Visit;

constexpr std::size_t kMaxSteps = 32;  // Each is a level of recursion.

bool joins(Split::Join join, bool after_match, bool is_match) {
  if (after_match) return join == (is_match ? Split::Join::kMatches : Split::Join::kMatchAndGap);
  return is_match && join == Split::Join::kGapAndMatch;
}

void cut_and_join(Split::Join join, const Regex& regex, std::string_view text, const Visit& visit) {
  std::size_t begin = 0;
  bool after_match = false;
  regex.split(text, [&](std::string_view part, bool is_match) {
    const std::size_t at = part.data() - text.data();
    if (at > 0 && !joins(join, after_match, is_match)) {
      visit(text.substr(begin, at - begin));
      begin = at;
    }
    after_match = is_match;
  });
  visit(text.substr(begin));
}

void cut_digits(const Digits& step, std::string_view text, const Visit& visit) {
  std::size_t begin = 0;
  bool after_digit = false;
  for (std::size_t at = 0; at < text.size();) {
    const auto [code, length] = character_at(text, at);
    const bool digit = is_number(code);
    if (at > 0 && (digit != after_digit || (digit && step.individual))) {
      visit(text.substr(begin, at - begin));
      begin = at;
    }
    after_digit = digit;
    at += length;
  }
  visit(text.substr(begin));
}

void mark_spaces(const Metaspace& step, std::string_view text, bool opens_text,
                 const Visit& visit) {
  std::string marked = replace_all(text, " ", step.mark);
  const bool prepend = step.prepend == Metaspace::Scheme::kAlways ||
                       (step.prepend == Metaspace::Scheme::kFirst && opens_text);
  if (prepend && !marked.starts_with(step.mark)) marked.insert(0, step.mark);
  for (std::string_view rest = marked; !rest.empty();) {
    const std::string_view word = rest.substr(0, step.split ? rest.find(step.mark, 1) : rest.npos);
    visit(word);
    rest.remove_prefix(word.size());
  }
}

void spell_bytes(const ByteLevel& step, const std::optional<Regex>& regex, std::string_view text,
                 const Visit& visit) {
  std::string spaced;
  if (step.add_prefix_space && !text.starts_with(' ')) text = spaced.append(" ").append(text);
  if (regex) {
    regex->split(text, [&](std::string_view word, bool) { visit(to_byte_alphabet(word)); });
  } else {
    visit(to_byte_alphabet(text));
  }
}

}  // namespace

PreTokenizer::PreTokenizer(const std::vector<TokenizerDescription::PreTokenizerStep>& steps) {
  if (steps.size() > kMaxSteps)
    unsupported(fmt::format("a run of over {} pre-tokenizers", kMaxSteps));
  for (const auto& step : steps) {
    Stage& stage = stages_.emplace_back(Stage{step, std::nullopt});
    if (const auto* pattern = std::get_if<Split>(&step)) {
      stage.regex.emplace(pattern->pattern);
    } else if (const auto* metaspace = std::get_if<Metaspace>(&step)) {
      const std::string& mark = metaspace->mark;
      if (mark.empty() || character_at(mark, 0).length != mark.size()) {
        malformed(fmt::format("Metaspace's replacement {} is not one character", excerpt(mark)));
      }
    } else if (const auto* byte_level = std::get_if<ByteLevel>(&step)) {
      if (&step != &steps.back()) unsupported("a pre-tokenizer after ByteLevel");
      if (byte_level->gpt2_split) stage.regex.emplace(kGpt2Pattern);
    }
  }
}

void PreTokenizer::split(std::string_view text, bool opens_text, const Visit& visit) const {
  run(0, text, opens_text, visit);
}

void PreTokenizer::run(std::size_t index, std::string_view text, bool opens_text,
                       const Visit& visit) const {
  if (index == stages_.size()) return visit(text);
  const Stage& stage = stages_[index];
  if (const auto* byte_level = std::get_if<ByteLevel>(&stage.step)) {
    return spell_bytes(*byte_level, stage.regex, text, visit);
  }
  const Visit next = [&](std::string_view part) {
    run(index + 1, part, std::exchange(opens_text, false), visit);
  };
  if (const auto* pattern = std::get_if<Split>(&stage.step)) {
    if (pattern->join != Split::Join::kNone) {
      return cut_and_join(pattern->join, *stage.regex, text, next);
    }
    stage.regex->split(text, [&](std::string_view part, bool is_match) {
      if (is_match ? pattern->keep_matches : pattern->keep_gaps) next(part);
      opens_text = false;
    });
  } else if (const auto* digits = std::get_if<Digits>(&stage.step)) {
    cut_digits(*digits, text, next);
  } else {
    mark_spaces(std::get<Metaspace>(stage.step), text, opens_text, next);
  }
}

}  // namespace pd::bpe
