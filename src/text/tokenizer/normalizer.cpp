#include "text/tokenizer/normalizer.h"

#include <algorithm>

#include "text/tokenizer/refusals.h"
#include "text/tokenizer/unicode.h"

namespace pd::bpe {
namespace {

using Description = TokenizerDescription;

constexpr std::size_t kMaxGrowth = 16;

MarkedText replaced(const MarkedText& marked, const Description::Replace& step) {
  MarkedText result;
  std::string_view rest = marked.text();
  for (std::size_t at = rest.find(step.from); at != rest.npos; at = rest.find(step.from)) {
    result.append(marked, rest.substr(0, at));
    // A message may end with the space that opens the template's "▁</s>".
    const std::string_view old = rest.substr(at, step.from.size());
    result.append({step.to, old == " " ? Origin::kTemplate : marked.origin_of(old)});
    rest.remove_prefix(at + old.size());
  }
  result.append(marked, rest);
  return result;
}

// Nothing combines with an ASCII character that follows it, so the text goes a run at a time: some
// ASCII, then the rest. Up to its first change, a run keeps its origins.
MarkedText composed(const MarkedText& marked) {
  if (marked.origin() == Origin::kTemplate) return {to_nfc(marked.text()), Origin::kTemplate};
  const auto is_ascii = [](char byte) { return (byte & 0x80) == 0; };
  MarkedText result;
  for (std::string_view rest = marked.text(); !rest.empty();) {
    const auto end = std::find_if(std::ranges::find_if_not(rest, is_ascii), rest.end(), is_ascii);
    std::string_view run = rest.substr(0, end - rest.begin());
    rest.remove_prefix(run.size());
    const std::string fresh = to_nfc(run);
    const std::size_t kept = std::ranges::mismatch(run, fresh).in1 - run.begin();
    result.append(marked, run.substr(0, kept));
    result.append({fresh.substr(kept), marked.origin_of(run.substr(kept))});
  }
  return result;
}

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

MarkedText Normalizer::apply(MarkedText text) const {
  for (const auto& step : steps_) {
    if (const auto* prepend = std::get_if<Description::Prepend>(&step)) {
      if (text.size() == 0) continue;
      MarkedText prefixed(prepend->prefix, Origin::kTemplate);
      prefixed.append(text);
      text = std::move(prefixed);
    } else if (const auto* replace = std::get_if<Description::Replace>(&step)) {
      text = replaced(text, *replace);
    } else {
      text = composed(text);
    }
  }
  return text;
}

}  // namespace pd::bpe
