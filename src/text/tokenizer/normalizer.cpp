#include "text/tokenizer/normalizer.h"

#include <algorithm>

#include "text/tokenizer/refusals.h"
#include "text/tokenizer/unicode.h"

namespace pd::bpe {
namespace {

using Description = TokenizerDescription;

constexpr std::size_t kMaxGrowth = 16;

}  // namespace

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  result.reserve(text.size());
  for (std::size_t at = text.find(from); at != text.npos; at = text.find(from)) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  result += text;
  return result;
}

Normalizer::Normalizer(std::vector<Description::NormalizerStep> steps) : steps_(std::move(steps)) {
  std::size_t growth = 1;
  for (const auto& step : steps_) {
    const auto* replace = std::get_if<Description::Replace>(&step);
    if (!replace) continue;
    if (replace->from.empty()) unsupported("a Replace normalizer with an empty pattern");
    growth *= std::max<std::size_t>(1, ceil_div(replace->to.size(), replace->from.size()));
    if (growth > kMaxGrowth) {
      unsupported(fmt::format("a normalizer that lengthens text over {} times", kMaxGrowth));
    }
  }
}

std::string Normalizer::apply(std::string_view text) const {
  std::string result(text);
  for (const auto& step : steps_) {
    if (const auto* prepend = std::get_if<Description::Prepend>(&step)) {
      if (!result.empty()) result.insert(0, prepend->prefix);
    } else if (const auto* replace = std::get_if<Description::Replace>(&step)) {
      result = replace_all(result, replace->from, replace->to);
    } else {
      result = to_nfc(result);
    }
  }
  return result;
}

}  // namespace pd::bpe
