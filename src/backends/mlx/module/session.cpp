#include "backends/mlx/module/session.h"

#include <mlx/memory.h>
#include <mlx/transforms.h>

#include "base/error.h"

namespace pd::mlx {

std::string describe_fault(const std::exception& error) {
  const std::string_view what = error.what();
  return fmt::format("MLX failed: {}; free some memory, or use --device cpu",
                     what.substr(0, what.find('\n')));
}

Session::Session(const Model& model, DType type, int load_threads, MlxThread& thread)
    : spec_(model.spec),
      kv_type_(inner_type(type)),
      thread_(thread),
      transformer_(model, type, ThreadPool(load_threads)) {}

void Session::guard(const std::function<void()>& action) {
  if (!fault_.empty()) return;
  try {
    action();
  } catch (const std::exception& error) {
    fault_ = describe_fault(error);
  }
}

void Session::open(SeqId seq, std::optional<Prefix> from) {
  sequences_[seq].kv =
      from ? sequences_.at(from->seq).kv
           : std::vector(spec_.layer_count(), KvCache(spec_.attention(0), kv_type_));
  if (from) truncate(seq, from->length);
}

void Session::truncate(SeqId seq, int length) {
  Sequence& sequence = sequences_.at(seq);
  sequence.paused.clear();
  sequence.sampled.reset();
  for (KvCache& kv : sequence.kv) {
    kv.shrink(length);
    mx::async_eval(kv.arrays());
  }
}

KvSlab Session::read_kv(SeqId seq, int layer, Range tokens) const {
  if (!fault_.empty()) throw Error(fault_);
  return unpack(sequences_.at(seq).kv[layer].pack(tokens), layer, tokens, kv_type_);
}

void Session::write_kv(SeqId seq, const KvSlab& slab) {
  KvCache& kv = sequences_.at(seq).kv[slab.layer];
  kv.write(slab);
  mx::async_eval(kv.arrays());
}

void Session::submit(const Step& step, Done done) {
  Outputs outputs;
  std::vector<mx::array> wanted;
  if (!step.items.empty()) guard([&] { outputs = queue(step, wanted); });
  if (!fault_.empty()) wanted.clear();
  thread_.when_done(wanted, [this, wanted, outputs, report = std::move(done)] {
    std::vector<ItemResult> results;
    guard([&] {
      mx::eval(wanted);
      for (const auto& output : outputs) results.push_back(output ? read(*output) : ItemResult());
    });
    report(std::move(results), fault_);
  });
}

Session::Outputs Session::queue(const Step& step, std::vector<mx::array>& wanted) {
  std::vector<Segment> segments;
  std::vector<mx::array> tokens;
  std::vector<mx::array> resumed;
  int rows = 0;
  for (const Item& item : step.items) {
    Sequence& sequence = sequences_.at(item.seq);
    segments.push_back({{rows, rows + item.size()}, item.start, &sequence.kv});
    rows += item.size();
    tokens.push_back(item.tokens.empty() ? sequence.sampled.value()
                                         : mx::array(item.tokens.begin(), {item.size()}));
    if (step.layers.begin > 0) resumed.push_back(sequence.paused.extract(item.start).mapped());
    // MLX keeps freed buffers for reuse, and those of outgrown sizes would only pile up.
    if (item.end() / KvCache::kGrowth > item.start / KvCache::kGrowth) mx::clear_cache();
  }

  mx::array x = resumed.empty() ? transformer_.embed(mx::concatenate(tokens))
                                : mx::concatenate(std::move(resumed), 0);
  for (int layer = step.layers.begin; layer < step.layers.end; ++layer) {
    x = queue_layer(step, layer, x, segments, wanted);
  }
  if (step.layers.end == spec_.layer_count()) return sample(step, x, segments, tokens, wanted);

  for (std::size_t i = 0; i < segments.size(); ++i) {
    const Item& item = step.items[i];
    sequences_.at(item.seq).paused.insert_or_assign(item.start, part(x, 0, segments[i].rows));
  }
  return Outputs(step.items.size());
}

// A layer at a time, so that the device starts early, and so that tees and earlier steps are
// reported while async_eval, which waits when MLX's queue is full, still has this step to go.
mx::array Session::queue_layer(const Step& step, int layer, const mx::array& x,
                               std::span<const Segment> segments, std::vector<mx::array>& wanted) {
  mx::array next = transformer_.run_layer(layer, x, segments);
  std::vector<mx::array> written;
  std::vector<mx::array> teed;
  for (std::size_t i = 0; i < segments.size(); ++i) {
    const KvCache& kv = (*segments[i].kv)[layer];
    for (mx::array& array : kv.arrays()) written.push_back(std::move(array));
    if (step.items[i].tee) teed.push_back(kv.pack(segments[i].positions()));
  }

  // Without outputs the last layer is needed only for its KV. A small array stands for that KV,
  // because holding the cache itself would make the next step copy it.
  const bool last = layer == spec_.layer_count() - 1;
  wanted = {last ? (*segments[0].kv)[layer].pack({0, 1}) : next};
  for (const auto* more : {&teed, &wanted})
    written.insert(written.end(), more->begin(), more->end());
  mx::async_eval(std::move(written));

  auto packed = teed.begin();
  for (std::size_t i = 0; i < segments.size(); ++i) {
    if (!step.items[i].tee) continue;
    const mx::array& kv = *packed++;
    thread_.when_done({kv},
                      [this, kv, layer, at = segments[i].positions(), tee = step.items[i].tee] {
                        guard([&] { tee(unpack(kv, layer, at, kv_type_)); });
                      });
  }
  thread_.poll();
  return next;
}

Session::Outputs Session::sample(const Step& step, const mx::array& x,
                                 std::span<const Segment> segments,
                                 std::span<const mx::array> tokens,
                                 std::vector<mx::array>& wanted) {
  Outputs outputs(step.items.size());
  std::vector<mx::array> rows;
  for (std::size_t i = 0; i < segments.size(); ++i) {
    const int end = segments[i].rows.end;
    if (const int count = step.items[i].outputs) rows.push_back(part(x, 0, {end - count, end}));
  }
  if (rows.empty()) return outputs;
  const mx::array logits = transformer_.logits(mx::concatenate(std::move(rows), 0));
  mx::async_eval(logits);

  int row = 0;
  for (std::size_t i = 0; i < segments.size(); ++i) {
    const Item& item = step.items[i];
    if (item.outputs == 0) continue;
    const mx::array own = part(logits, 0, {row, row + item.outputs});
    row += item.outputs;
    Output output = {sample_on_device(item, tokens[i], own)};
    const auto& [chosen, finite] = output.samples;
    sequences_.at(item.seq).sampled = part(chosen, 0, {item.outputs - 1, item.outputs});
    wanted.insert(wanted.end(), {chosen, finite});
    if (item.want_logits) output.logits = wanted.emplace_back(mx::contiguous(own));
    outputs[i] = std::move(output);
  }
  mx::async_eval(wanted);
  return outputs;
}

ItemResult Session::read(const Output& output) {
  const auto& [tokens, finite] = output.samples;
  if (!*finite.data<bool>()) return ItemResult::not_finite();
  ItemResult result = {.tokens = {tokens.data<Token>(), tokens.data<Token>() + tokens.size()}};
  if (const auto& logits = output.logits) {
    result.logits.assign(logits->data<float>(), logits->data<float>() + logits->size());
  }
  return result;
}

}  // namespace pd::mlx
