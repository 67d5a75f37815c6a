#include "engine/perplexity.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>

#include "base/error.h"
#include "device/compare.h"
#include "engine/devices.h"

namespace pd {
namespace {

constexpr SeqId kSeq = 1;

// e^x for x <= 0, to six digits, or next to nothing. Unlike std::exp, it compiles to vectors.
float small_exp(float x) {
  constexpr float kRound = 0x1.8p23F;  // adding it leaves the whole part in the lowest bits
  constexpr auto kLowest = std::bit_cast<std::int32_t>(80.0F);
  x = -std::bit_cast<float>(std::min(std::bit_cast<std::int32_t>(x) & 0x7FFFFFFF, kLowest));
  const float rounded = x * std::numbers::log2e_v<float> + kRound;
  const float rest = x - (rounded - kRound) * std::numbers::ln2_v<float>;
  float series = 1.0F / 720;
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = series * rest + term;
  }
  return series * std::bit_cast<float>((std::bit_cast<std::uint32_t>(rounded) + 127) << 23);
}

double log_sum_exp(std::span<const float> logits, float largest) {
  std::array<double, 32> sums{};
  for (; logits.size() >= sums.size(); logits = logits.subspan(sums.size())) {
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += small_exp(logits[i] - largest);
  }
  for (const float logit : logits) sums[0] += small_exp(logit - largest);
  return largest + std::log(std::reduce(sums.begin(), sums.end()));
}

int window_size(const ModelSpec& spec, const EngineOptions& options) {
  constexpr int kUsual = 512;
  constexpr int kSmallest = 3;  // with one token to score
  const int size = options.context > 0 ? options.context : std::min(kUsual, spec.context);
  if (size < kSmallest) {
    fail<UsageError>("a window of {} tokens has none to score; raise --context", size);
  }
  if (size > spec.context) {
    options.warn(fmt::format("the model was made for {} tokens; beyond that it predicts worse",
                             spec.context));
  }
  return size;
}

void check_room(const Runner& runner, const std::string& name, int positions) {
  if (const int held = runner.capacity().context; held < positions) {
    fail("{} holds {} tokens, and its part of a window needs {}; lower --context", name, held,
         positions);
  }
}

// The sum of -log p over the window's tokens after `middle`.
double score(const LoadedDevices& loaded, const ModelSpec& spec, std::span<const Token> window,
             int middle) {
  Runner& decode = *loaded.owned.front();
  open_with_prompt(loaded.readers, decode, kSeq, spec.layer_count(), window.first(middle));
  const int last = static_cast<int>(window.size()) - 1;  // it is only predicted, never read
  const std::size_t vocab = spec.vocab;
  double loss = 0;
  for (int start = middle; start < last; start += decode.capacity().step_outputs) {
    const int count = std::min(last - start, decode.capacity().step_outputs);
    const auto tokens = window.subspan(start, count);
    const ItemResult result = run_alone(decode, spec.layer_count(),
                                        {.seq = kSeq,
                                         .start = start,
                                         .tokens = {tokens.begin(), tokens.end()},
                                         .outputs = count,
                                         .want_logits = true});
    for (int i = 0; i < count; ++i) {
      const auto logits = std::span(result.logits).subspan(i * vocab, vocab);
      const float best = logits[result.tokens[i]];  // the sample is greedy
      loss += log_sum_exp(logits, best) - logits[window[start + i + 1]];
    }
  }
  decode.close(kSeq);
  return loss;
}

}  // namespace

Perplexity measure_perplexity(OpenModel& open, const EngineOptions& options, std::string_view text,
                              const PerplexityProgress& progress) {
  const ModelSpec& spec = open.model->spec;
  require_head(spec);
  const int size = window_size(spec, options);
  const Tokenizer& tokenizer = open.text.tokenizer();
  if (text.ends_with('\n')) text.remove_suffix(1);
  const std::vector<Token> tokens = tokenizer.encode(text, true);
  open.check_tokens(tokens);
  const int windows = static_cast<int>(tokens.size()) / size;
  if (windows == 0) {
    fail("the text has {} tokens and one window needs {}; give a longer text or lower --context",
         tokens.size(), size);
  }
  const std::vector<Token> bare = tokenizer.encode("a", false);
  const bool has_bos = !bare.empty() && tokenizer.encode("a", true).front() != bare.front();

  EngineOptions sized = options;
  sized.context = size;
  const Placements placements = place(sized, *open.model);
  const int middle = size / 2;
  const LoadedDevices loaded(placements, open.model);
  check_room(*loaded.owned.front(), placements.devices.front().name, size);
  for (const Runner* reader : loaded.readers)
    check_room(*reader, placements.reader_names(), middle);

  Perplexity result;
  double loss = 0;
  for (int done = 0; done < windows; ++done) {
    const auto first = tokens.begin() + std::ptrdiff_t{done} * size;
    std::vector<Token> window(first, first + size);
    if (has_bos) window.front() = tokens.front();
    loss += score(loaded, spec, window, middle);
    result.tokens += size - middle - 1;
    result.value = std::exp(loss / result.tokens);
    progress(done + 1, windows, result);
  }
  open.model->check_files();
  return result;
}

}  // namespace pd
