#include "backends/mlx/module/session.h"

#include <mlx/memory.h>
#include <mlx/transforms.h>

#include <algorithm>
#include <climits>
#include <iterator>

#include "base/error.h"
#include "base/overloaded.h"

namespace pd::mlx {

std::string describe_fault(const std::exception& error) {
  const std::string_view what = error.what();
  return fmt::format("MLX failed: {}; free some memory, or use --device cpu",
                     what.substr(0, what.find('\n')));
}

Session::Session(const Model& model, DType type, int load_threads, MlxThread& thread)
    : model_(model),
      spec_(model.spec),
      retention_(spec_),
      kv_type_(inner_type(type)),
      coder_(spec_.kv_type == KvType::kQ8 ? std::make_shared<KvCoder>(kv_type_) : nullptr),
      thread_(thread),
      transformer_(model, type, ThreadPool(load_threads)),
      kv_free_after_(spec_.layer_count()) {}

void Session::guard(const std::function<void()>& action) {
  if (!fault_.empty()) return;
  try {
    action();
  } catch (const std::exception& error) {
    fault_ = describe_fault(error);
  }
}

void Session::open(SeqId seq, std::optional<Prefix> from) {
  Sequence& sequence = sequences_[seq];
  sequence.states.resize(spec_.layer_count());
  for (int layer = 0; layer < spec_.layer_count(); ++layer) {
    const Overloaded cache = {
        [&](const AttentionSpec& kind) { return KvCache(kind, kv_type_, coder_); },
        [&](const LatentAttentionSpec& kind) { return KvCache(kind, kv_type_, coder_); },
        [&](const auto& /*without KV*/) { return KvCache(AttentionSpec(), kv_type_); }};
    sequence.kv.push_back(std::visit(cache, spec_.layers[layer].mixer));
    if (!from) continue;
    const Sequence& source = sequences_.at(from->seq);
    const bool all = !from->only_full_attention;
    if (all || retention_.window(layer) == 0) sequence.kv.back() = source.kv[layer];
    if (all) sequence.states[layer] = source.states[layer];
  }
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
  for (Snapshots<State>& states : sequence.states) states.truncate(length);
}

void Session::give_back(SeqId seq, int length, Positions checkpoints, int least) {
  Sequence& sequence = sequences_.at(seq);
  for (Snapshots<State>& states : sequence.states) states.thin(checkpoints);
  checkpoints.erase(checkpoints.upper_bound(length), checkpoints.end());
  checkpoints.insert(length);
  for (int layer = 0; layer < spec_.layer_count(); ++layer) {
    if (spec_.kv_width(layer) == 0 || retention_.window(layer) == 0) continue;
    std::vector<Range> kept = kept_ranges(retention_.window(layer), checkpoints);
    kept.back().end = INT_MAX;
    if (sequence.kv[layer].keep_only(kept, least)) mx::async_eval(sequence.kv[layer].arrays());
  }
}

mx::array Session::pack(SeqId seq, const KvSlab& outline) const {
  const Sequence& sequence = sequences_.at(seq);
  if (outline.width > 0) return sequence.kv[outline.layer].pack(outline.tokens);
  return mx::contiguous(mx::concatenate(sequence.states[outline.layer].at(outline.tokens.end), 0));
}

KvSlab Session::filled(const KvSlab& outline, const mx::array& packed) const {
  if (outline.width > 0) return unpack(packed, outline.layer, outline.tokens, kv_type_);
  mx::eval(packed);
  const KvSlab slab = outline.allocated(DType::kF32);
  std::copy_n(packed.data<float>(), slab.state_size, slab.state());
  return slab;
}

KvSlab Session::read_kv(SeqId seq, const KvSlab& outline) const {
  if (!fault_.empty()) throw Error(fault_);
  return outline.is_blank() ? outline : filled(outline, pack(seq, outline));
}

void Session::write_kv(SeqId seq, const KvSlab& slab) {
  if (slab.state_size > 0) {
    sequences_.at(seq).states[slab.layer].add(
        slab.tokens.end, {mx::array(slab.state(), {static_cast<int>(slab.state_size)})});
  }
  if (slab.width == 0) return;
  KvCache& kv = sequences_.at(seq).kv[slab.layer];
  kv.write(slab);
  mx::async_eval(kv.arrays());
}

void Session::submit(const Step& step, Done done) {
  Outputs outputs;
  std::vector<mx::array> wanted;
  if (!step.items.empty()) guard([&] { outputs = queue(step, wanted); });
  if (!fault_.empty()) wanted.clear();
  passed(thread_.when_done(wanted, [this, wanted, outputs, report = std::move(done)] {
    std::vector<ItemResult> results;
    guard([&] {
      mx::eval(wanted);
      for (const auto& output : outputs) results.push_back(output ? read(*output) : ItemResult());
    });
    report(std::move(results), fault_);
  }));
}

void Session::passed(MlxThread::Ticket ticket) {
  if (last_read_kv_) kv_free_after_[*last_read_kv_] = ticket;
  last_read_kv_.reset();
}

Session::Outputs Session::queue(const Step& step, std::vector<mx::array>& wanted) {
  Batch batch;
  std::vector<Segment>& segments = batch.segments;
  std::vector<mx::array> tokens;
  std::vector<mx::array> resumed;
  int rows = 0;
  for (const Item& item : step.items) {
    Sequence& sequence = sequences_.at(item.seq);
    segments.push_back(
        {{rows, rows + item.size()}, item.start, &sequence.kv, &sequence.states, item.draft});
    rows += item.size();
    tokens.push_back(item.tokens.empty() ? sequence.sampled.value()
                                         : mx::array(item.tokens.begin(), {item.size()}));
    if (step.layers.begin > 0) resumed.push_back(sequence.paused.extract(item.start).mapped());
    // MLX keeps freed buffers for reuse, and those of outgrown sizes would only pile up.
    if (item.end() / KvCache::kGrowth > item.start / KvCache::kGrowth) mx::clear_cache();
  }

  // Without outputs, nothing needs the layers after the last that keeps KV.
  const bool to_the_end = step.layers.end == spec_.layer_count() && model_.part.has_head;
  const bool sampled = std::ranges::any_of(step.items, &Item::outputs);
  const int last = to_the_end && !sampled ? spec_.last_kv_layer() : spec_.layer_count() - 1;

  if (spec_.layer_input && step.layers.begin <= last) batch.tokens = read_tokens(step, tokens);
  mx::array x = !resumed.empty()              ? mx::concatenate(std::move(resumed), 0)
                : model_.part.first_layer > 0 ? given_hidden(step)
                : batch.tokens                ? batch.tokens->embedded
                                              : transformer_.embed(mx::concatenate(tokens));
  if (model_.join && step.layers.begin == 0) x = transformer_.join(x, given_hidden(step));
  for (int layer = step.layers.begin; layer < step.layers.end; ++layer) {
    if (layer <= last) {
      x = queue_layer(step, layer, layer == last && model_.part.has_head, x, batch, wanted);
    } else {
      queue_tees(step, layer, {});
    }
  }
  if (to_the_end) return sample(step, x, segments, tokens, wanted);

  Outputs outputs(step.items.size());
  for (std::size_t i = 0; i < segments.size(); ++i) {
    const Item& item = step.items[i];
    const mx::array own = part(x, 0, segments[i].rows);
    if (step.layers.end < spec_.layer_count()) {
      sequences_.at(item.seq).paused.insert_or_assign(item.start, own);
    } else {
      outputs[i] = Output{.hidden = wanted.emplace_back(mx::contiguous(own))};
      mx::async_eval(wanted.back());
    }
  }
  return outputs;
}

mx::array Session::given_hidden(const Step& step) const {
  std::vector<float> all;
  for (const Item& item : step.items) {
    const std::size_t end = all.size() + static_cast<std::size_t>(item.size()) * spec_.hidden;
    all.insert(all.end(), item.hidden.begin(), item.hidden.end());
    all.resize(end);
  }
  return mx::reshape(upload(all), {-1, spec_.hidden});
}

// The host looks the tokens up, so it has to wait for one that is fed back.
TokenRows Session::read_tokens(const Step& step, const std::vector<mx::array>& tokens) {
  std::vector<Token> all;
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    const std::vector<Token>& given = step.items[i].tokens;
    all.insert(all.end(), given.begin(), given.end());
    if (given.empty()) all.push_back(mx::array(tokens[i]).item<Token>());
  }
  return {transformer_.embed(mx::concatenate(tokens)), look_up_table(model_, all)};
}

// Starts computing what the layer's tees are to get, along with `due`.
void Session::queue_tees(const Step& step, int layer, std::vector<mx::array> due) {
  struct Delivery {
    const KvSink* tee = nullptr;
    KvSlab outline;
    std::vector<mx::array> packed;  // none for a blank slab
  };
  std::vector<Delivery> deliveries;
  for (const Item& item : step.items) {
    if (!item.tee) continue;
    for (const KvSlab& one : retention_.outline(layer, {item.start, item.end()}, item.tee_stops)) {
      deliveries.push_back({&item.tee, one});
      if (!one.is_blank()) deliveries.back().packed = {due.emplace_back(pack(item.seq, one))};
    }
  }
  if (!due.empty()) mx::async_eval(std::move(due));
  for (const Delivery& one : deliveries) {
    thread_.when_done(
        one.packed, [this, tee = *one.tee, outline = one.outline, packed = one.packed] {
          guard([&] { tee(packed.empty() ? outline : filled(outline, packed.front())); });
        });
  }
}

// A layer at a time, so that the device starts early, and so that tees and earlier steps are
// reported while async_eval, which waits when MLX's queue is full, still has this step to go.
mx::array Session::queue_layer(const Step& step, int layer, bool last, const mx::array& x,
                               const Batch& batch, std::vector<mx::array>& wanted) {
  const bool has_kv = spec_.kv_width(layer) > 0;
  if (has_kv) thread_.wait_for(kv_free_after_[layer]);
  mx::array next = transformer_.run_layer(layer, x, batch);
  const bool has_state = spec_.state_size(layer) > 0;
  const auto kept = [&](const Segment& segment) {
    return has_state ? (*segment.states)[layer].newest() : (*segment.kv)[layer].arrays();
  };
  std::vector<mx::array> written;
  for (const Segment& segment : batch.segments) {
    if (has_kv || has_state) std::ranges::move(kept(segment), std::back_inserter(written));
  }

  // Without outputs the last layer is needed only for what it keeps. A small array stands for KV,
  // because holding the cache itself would make the next step copy it.
  const Segment& first = batch.segments.front();
  if (last && has_state) {
    wanted = written;
  } else {
    wanted = {last && has_kv ? (*first.kv)[layer].pack({first.start, first.start + 1}) : next};
    written.push_back(wanted.front());
  }
  queue_tees(step, layer, std::move(written));
  passed(thread_.when_done(wanted, [] {}));
  const auto* attention = std::get_if<AttentionSpec>(&spec_.layers[layer].mixer);
  last_read_kv_ = attention ? attention->kv_from.value_or(layer) : layer;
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
  const mx::array hidden = mx::concatenate(std::move(rows), 0);
  const mx::array logits = transformer_.logits(hidden);
  mx::async_eval(logits);

  int row = 0;
  for (std::size_t i = 0; i < segments.size(); ++i) {
    const Item& item = step.items[i];
    if (item.outputs == 0) continue;
    const mx::array own = part(logits, 0, {row, row + item.outputs});
    row += item.outputs;
    Output output = {sampler_(item, tokens[i], own)};
    const auto& [chosen, finite] = output.samples.value();
    sequences_.at(item.seq).sampled = part(chosen, 0, {item.outputs - 1, item.outputs});
    wanted.insert(wanted.end(), {chosen, finite});
    if (item.want_logits) output.logits = wanted.emplace_back(mx::contiguous(own));
    if (item.want_hidden) {
      output.hidden = wanted.emplace_back(
          mx::contiguous(transformer_.final_norm(part(hidden, 0, {row - item.outputs, row}))));
    }
    outputs[i] = std::move(output);
  }
  mx::async_eval(wanted);
  return outputs;
}

ItemResult Session::read(const Output& output) {
  ItemResult result;
  if (output.samples) {
    const auto& [tokens, finite] = *output.samples;
    if (!*finite.data<bool>()) return ItemResult::not_finite();
    result.tokens.assign(tokens.data<Token>(), tokens.data<Token>() + tokens.size());
  }
  const auto copy = [](const std::optional<mx::array>& from, std::vector<float>& to) {
    if (from) to.assign(from->data<float>(), from->data<float>() + from->size());
  };
  copy(output.logits, result.logits);
  copy(output.hidden, result.hidden);
  return result;
}

}  // namespace pd::mlx
