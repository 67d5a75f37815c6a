#include "planner/calibrate.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <random>
#include <thread>

#include "base/error.h"
#include "base/system.h"

namespace pd::planner {
namespace {

constexpr SeqId kSeq = 1;
constexpr int kVocab = 256;
constexpr int kLongest = 2048;
constexpr int kDeep = 1024;  // the position at which attention's cost is measured

class Calibrator {
 public:
  Calibrator(Runner& runner, const ModelSpec& spec, const Calibration& calibration)
      : runner_(runner),
        spec_(spec),
        retention_(spec),
        calibration_(calibration),
        capacity_(runner.capacity()),
        longest_(std::min({kLongest, capacity_.step_tokens, capacity_.context})),
        shortest_(std::min(round_up(16, capacity_.chunk), longest_)),
        turn_ms_(milliseconds(calibration.budget) / 10) {
    profile_.capacity = capacity_;
  }
  ~Calibrator() { runner_.close(kSeq); }

  Profile measure_local() {
    const int group = std::min(capacity_.layer_group, calibration_.layers);
    run_afresh(shortest_, group);
    deadline_ = Clock::now() + calibration_.budget;
    Sample latest = {{0, shortest_}, run_afresh(shortest_, group) * scale(group, shortest_)};
    bool deep = false;
    for (int count = shortest_;; count = std::min(4 * count, longest_)) {
      const double expected_ms = latest.ms * count / latest.tokens.size();
      if (count > shortest_ && expected_ms / scale(group, count) > left_ms()) break;
      latest = {{0, count}, best_of_a_few(count, expected_ms)};
      profile_.add_read(latest);
      if (count == shortest_ && calibration_.decodes) {
        profile_.add_answer({{0, 1}, best_of_a_few(1, latest.ms / 2)});
      }
      if (count > shortest_ && !std::exchange(deep, true)) measure_deep(latest);
      if (count == longest_) break;
    }
    return profile_;
  }

  // Another machine runs all layers, so a prompt that takes too long is given up.
  Profile measure_remote() {
    deadline_ = Clock::now() + calibration_.budget;
    std::vector<Token> repeatable;
    for (int count = 1;; count = std::min(count == 1 ? shortest_ : 4 * count, longest_)) {
      const std::vector<Token> prompt = fresh_tokens(count);
      const auto start = Clock::now();
      const std::optional<Pulled> pulled = pull(prompt);
      if (!pulled) {
        if (profile_.reads.size() < 2) {
          profile_.add_read({{0, count}, 2 * milliseconds(Clock::now() - start)});
        }
        break;
      }
      // A shorter prompt that was slower had to wake the worker up.
      std::erase_if(profile_.reads,
                    [&](const Sample& one) { return one.ms > 1.5 * pulled->read.ms; });
      profile_.add_read(pulled->read);
      repeatable = prompt;
      if (count == longest_ || (count > shortest_ && 4 * pulled->ms > left_ms())) break;
    }
    // The worker now has that prompt cached, so this is the link's time, and a short step's.
    if (const std::optional<Pulled> pulled =
            repeatable.size() > 1 ? pull(repeatable) : std::nullopt) {
      const double link_ms = std::max(pulled->ms - profile_.reads.front().ms, pulled->ms / 4);
      profile_.link_bytes_a_ms = bytes_of(repeatable) / link_ms;
    }
    return profile_;
  }

 private:
  struct Pulled {
    double ms = 0;
    Sample read;  // without the link
  };

  double bytes_of(const std::vector<Token>& prompt) const {
    return static_cast<double>(retention_.slab_bytes({static_cast<int>(prompt.size())}));
  }
  double left_ms() const { return milliseconds(deadline_ - Clock::now()); }

  std::vector<Token> fresh_tokens(int count) {
    std::vector<Token> tokens(count);
    for (Token& token : tokens)
      token = static_cast<Token>(random_() % std::min(spec_.vocab, kVocab));
    return tokens;
  }

  void reopen() {
    runner_.close(kSeq);
    runner_.open(kSeq, std::nullopt);
  }

  // From `depth` layers to all. A prompt skips most of the last, and an answer adds the head.
  double scale(int depth, int count) const {
    if (depth == spec_.layer_count()) return 1;
    const double head =
        1.0 * spec_.embedding_parameters() * spec_.layer_count() / spec_.active_parameters();
    return (spec_.layer_count() + (count == 1 ? head : -0.85)) / depth;
  }

  // As many layers as fit in one turn.
  int depth_for(double expected_ms) const {
    const double affordable = spec_.layer_count() * turn_ms_ / expected_ms;
    if (affordable >= calibration_.layers) return calibration_.layers;
    const int group = capacity_.layer_group;
    return std::min(std::max(static_cast<int>(affordable) / group, 1) * group, calibration_.layers);
  }

  ItemResult collect() {
    ItemResult result = runner_.collect().front();
    if (!result.ok()) throw Error(result.error);
    return result;
  }

  double run(Range tokens, int depth) {
    Item item = {.seq = kSeq, .start = tokens.begin, .tokens = fresh_tokens(tokens.size())};
    item.outputs = calibration_.decodes && depth == spec_.layer_count() ? 1 : 0;
    if (!calibration_.decodes) item.tee = [](const KvSlab&) {};
    const auto start = Clock::now();
    runner_.submit({{0, depth}, {std::move(item)}});
    collect();
    return std::max(milliseconds(Clock::now() - start), 1e-3);
  }

  double run_afresh(int count, int depth) {
    reopen();
    return run({0, count}, depth);
  }

  // A first run that is much slower than expected had kernels to choose, or weights to page in.
  double best_of_a_few(int count, double expected_ms) {
    const int depth = depth_for(expected_ms);
    const double factor = scale(depth, count);
    double spent = run_afresh(count, depth);
    double best = spent;
    for (int runs = 1; runs < 5; ++runs) {
      if (spent + best > turn_ms_ && (runs > 1 || best * factor < 1.5 * expected_ms)) break;
      const double ms = run_afresh(count, depth);
      spent += ms;
      best = std::min(best, ms);
    }
    return best * factor;
  }

  std::size_t largest_slab_bytes(int positions) const {
    std::size_t most = 0;
    for (int layer = 0; layer < spec_.layer_count(); ++layer) {
      for (const KvSlab& slab : retention_.outline(layer, {0, positions})) {
        most = std::max(most, slab.bytes());
      }
    }
    return most;
  }

  // The same number of tokens after KV that is made up, and whose import gives the link's speed.
  void measure_deep(Sample shallow) {
    const int count = shallow.tokens.size();
    const int depth = depth_for(3 * shallow.ms);
    const int start = std::min(kDeep, capacity_.context - count - shortest_ - 2);
    if (start < count || 2 * shallow.ms / scale(depth, count) > left_ms()) return;
    reopen();
    const auto zeros = std::make_shared<Buffer>(largest_slab_bytes(start));
    std::memset(zeros->data(), 0, zeros->size());
    if (!runner_.reserve(kSeq, start + shortest_ + count + 2)) return;
    const auto began = Clock::now();
    std::size_t bytes = 0;
    for (int layer = 0; layer < depth; ++layer) {
      for (KvSlab& slab : retention_.outline(layer, {0, start})) {
        slab.data = {zeros, zeros->data()};
        if (!runner_.import_kv(kSeq, slab)) return;
        bytes += slab.bytes();
      }
    }
    profile_.link_bytes_a_ms = 1.0 * bytes / milliseconds(Clock::now() - began);

    // A lazy device finishes the import in its next step.
    const Range timed = {start + shortest_, start + shortest_ + count};
    run({start, timed.begin}, depth);
    profile_.add_read({timed, run(timed, depth) * scale(depth, count)});
    if (!calibration_.decodes) return;
    const Range one = {timed.end, timed.end + 1};
    const double first_ms = run(one, depth);
    profile_.add_answer(
        {one, std::min(first_ms, run({one.end, one.end + 1}, depth)) * scale(depth, 1)});
  }

  std::optional<Pulled> pull(const std::vector<Token>& prompt) {
    reopen();
    const auto start = Clock::now();
    runner_.submit({{0, spec_.layer_count()}, {{.seq = kSeq, .tokens = prompt}}});
    while (!runner_.finished()) {
      if (left_ms() < 0) {
        runner_.close(kSeq);
        runner_.collect();
        return std::nullopt;
      }
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
    const std::optional<RemoteTiming> remote = collect().remote;
    const Sample whole = {{0, static_cast<int>(prompt.size())}, milliseconds(Clock::now() - start)};
    return Pulled{whole.ms, profile_.take_link_from(whole, bytes_of(prompt),
                                                    remote.value_or(RemoteTiming{0, whole.ms}))};
  }

  Runner& runner_;
  const ModelSpec& spec_;
  Retention retention_;
  Calibration calibration_;
  Capacity capacity_;
  int longest_;
  int shortest_;
  double turn_ms_;  // for one sample
  Clock::time_point deadline_;
  std::minstd_rand random_{std::random_device()()};  // so that a worker has no prompt cached
  Profile profile_;
};

}  // namespace

Profile calibrate(Runner& runner, const ModelSpec& spec, const Calibration& calibration) {
  Calibrator calibrator(runner, spec, calibration);
  Profile profile =
      runner.capacity().holds_kv ? calibrator.measure_local() : calibrator.measure_remote();
  check_plausible(profile, spec);
  return profile;
}

std::shared_ptr<const Model> slice_of(const std::shared_ptr<const Model>& model, int layers) {
  const auto both = std::make_shared<std::pair<std::shared_ptr<const Model>, Model>>();
  both->first = model;  // the matrices point into it
  Model& slice = both->second;
  slice = {.spec = model->spec,
           .embedding = model->embedding,
           .input_table = model->input_table,
           .input_norm = model->input_norm,
           .layers = {model->layers.begin(), model->layers.begin() + layers},
           .final_norm = model->final_norm,
           .head = model->head};
  slice.spec.layers.resize(layers);
  // Every model has a layer with KV, and back ends count on that. A hybrid's may come late.
  int with_kv = 0;
  while (model->spec.kv_width(with_kv) == 0) ++with_kv;
  if (with_kv >= layers) {
    slice.spec.layers.back() = model->spec.layers[with_kv];
    slice.layers.back() = model->layers[with_kv];
  }
  slice.spec.vocab = slice.embedding.rows = std::min(slice.spec.vocab, kVocab);
  slice.head.rows = slice.spec.logit_count();
  slice.input_table.rows = std::min(slice.input_table.rows, kVocab);
  return {both, &slice};
}

}  // namespace pd::planner
