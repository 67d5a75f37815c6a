#include "device/compare.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace pd {
namespace {

double relative_error(const std::byte* actual, DType actual_type, const std::byte* expected,
                      DType expected_type, std::size_t count) {
  if (count == 0) return 0;
  std::vector<float> a(count);
  std::vector<float> e(count);
  convert(actual, actual_type, a.data(), DType::kF32, count);
  convert(expected, expected_type, e.data(), DType::kF32, count);
  double difference = 0;
  double size = 1e-30;
  for (std::size_t i = 0; i < count; ++i) {
    difference += std::pow(a[i] - e[i], 2);
    size += std::pow(e[i], 2);
  }
  return std::isnan(difference / size) ? INFINITY : std::sqrt(difference / size);
}

void import_or_fail(Runner& runner, SeqId seq, const KvSlab& slab) {
  if (!runner.import_kv(seq, slab)) throw Error(ItemResult::out_of_memory().error);
}

}  // namespace

ItemResult run_alone(Runner& runner, int layers, Item item) {
  Step step = {.layers = {0, layers}};
  step.items.push_back(std::move(item));
  runner.submit(std::move(step));
  ItemResult result = std::move(runner.collect().front());
  if (!result.ok()) throw Error(result.error);
  return result;
}

void open_with_prompt(const std::vector<Runner*>& readers, Runner& decode, SeqId seq, int layers,
                      std::span<const Token> prompt) {
  decode.open(seq, std::nullopt);
  const int size = static_cast<int>(prompt.size());
  const int each = ceil_div(size, static_cast<int>(readers.size()));
  int start = 0;
  for (Runner* reader : readers) {
    const bool split = reader != &decode;
    if (split) {
      reader->open(seq, std::nullopt);
      decode.export_kv(seq, {0, start},
                       [&](const KvSlab& slab) { import_or_fail(*reader, seq, slab); });
    }
    for (const int end = std::min(start + each, size); start < end;) {
      const auto chunk =
          prompt.subspan(start, std::min(end - start, reader->capacity().step_tokens));
      std::vector<KvSlab> slabs;
      Item item = {.seq = seq, .start = start, .tokens = {chunk.begin(), chunk.end()}};
      if (split) item.tee = [&](KvSlab slab) { slabs.push_back(std::move(slab)); };
      item.tee_stops = {end};
      start = item.end();
      run_alone(*reader, layers, std::move(item));
      for (const KvSlab& slab : slabs) import_or_fail(decode, seq, slab);
    }
    if (split) reader->close(seq);
  }
}

std::vector<KvSlab> kv_at(Runner& runner, SeqId seq, int position) {
  std::vector<KvSlab> kv;
  runner.export_kv(seq, {0, position}, [&](KvSlab slab) {
    if (slab.tokens.end == position) kv.push_back(std::move(slab));
  });
  return kv;
}

Trace trace_prompt(const std::vector<Runner*>& readers, Runner& decode, SeqId seq, int layers,
                   std::span<const Token> prompt) {
  const int last = static_cast<int>(prompt.size()) - 1;
  open_with_prompt(readers, decode, seq, layers, prompt.first(last));
  Trace trace;
  Item item = {.seq = seq,
               .start = last,
               .tokens = {prompt.end() - 1, prompt.end()},
               .outputs = 1,
               .want_logits = true};
  trace.logits = run_alone(decode, layers, std::move(item)).logits;
  trace.kv = kv_at(decode, seq, last + 1);
  return trace;
}

double Disagreement::worst_kv() const {
  double worst = 0;
  for (const Layer& layer : layers) worst = std::max({worst, layer.keys, layer.values});
  return worst;
}

double logprob_difference(std::span<const float> actual_logits,
                          std::span<const float> expected_logits) {
  const std::vector<float> actual = log_softmax(actual_logits);
  double worst = 0;
  for (const auto [id, logprob] : top_logprobs(expected_logits, 5)) {
    const double difference = std::abs(actual[id] - logprob);
    worst = std::isnan(difference) ? INFINITY : std::max(worst, difference);
  }
  return worst;
}

Disagreement compare(const Trace& actual, const Trace& expected) {
  Disagreement result;
  for (std::size_t layer = 0; layer < expected.kv.size(); ++layer) {
    const KvSlab& a = actual.kv.at(layer);
    const KvSlab& e = expected.kv[layer];
    if (a.tokens != e.tokens || a.width != e.width || a.state_size != e.state_size) {
      fail("the two runs hold different positions");
    }
    if (e.state_size > 0) {
      const double error = relative_error(a.data.get(), a.type, e.data.get(), e.type, e.state_size);
      result.layers.push_back({error, error});
      continue;
    }
    const int first = e.tokens.begin;
    const std::size_t count = static_cast<std::size_t>(e.tokens.size()) * e.width;
    result.layers.push_back(
        {relative_error(a.key(first), a.type, e.key(first), e.type, count),
         relative_error(a.value(first), a.type, e.value(first), e.type, count)});
  }
  result.logprob = logprob_difference(actual.logits, expected.logits);
  result.same_top_token =
      top_logprobs(actual.logits, 1)[0].id == top_logprobs(expected.logits, 1)[0].id;
  return result;
}

}  // namespace pd
