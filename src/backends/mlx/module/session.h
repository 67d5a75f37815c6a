#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "backends/mlx/module/mlx_thread.h"
#include "backends/mlx/module/sampler.h"
#include "backends/mlx/module/transformer.h"
#include "device/runner.h"

namespace pd::mlx {

// An Error's message for an exception of MLX's.
std::string describe_fault(const std::exception& error);

// The half of a runner that lives on the MlxThread: its arrays, and the queueing of its work.
// The other half has checked every call. Functions may throw whatever MLX throws.
class Session {
 public:
  // Gets a step's results, or else a fault of the whole device.
  using Done = std::function<void(std::vector<ItemResult>, std::string fault)>;

  // `model` must outlive this.
  Session(const Model& model, DType type, int load_threads, MlxThread& thread);

  void open(SeqId seq, std::optional<Prefix> from);
  void truncate(SeqId seq, int length);
  // Frees what the sequence needs neither at `length` and beyond, nor for a checkpoint. Windows are
  // copied to do that, so they wait until `least` positions can go.
  void give_back(SeqId seq, int length, Positions checkpoints, int least);
  void close(SeqId seq) { sequences_.erase(seq); }

  // Queues the step. Its tees, and then `done`, are called as the device gets there. Never throws.
  void submit(const Step& step, Done done);

  KvSlab read_kv(SeqId seq, const KvSlab& outline) const;
  void write_kv(SeqId seq, const KvSlab& slab);

  // Runs `action` unless there has been a fault. One that it throws is kept, and fails every later
  // step, since the KV can no longer be trusted.
  void guard(const std::function<void()>& action);

 private:
  struct Sequence {
    std::vector<KvCache> kv;               // [layers]
    std::vector<Snapshots<State>> states;  // [layers]
    std::map<int, mx::array> paused;       // an item's hidden state, by its start
    std::optional<mx::array> sampled;
  };
  struct Output {
    std::optional<Samples> samples;
    std::optional<mx::array> logits, hidden;
  };
  using Outputs = std::vector<std::optional<Output>>;  // [items]

  // These add what must be computed before the step counts as done to `wanted`.
  Outputs queue(const Step& step, std::vector<mx::array>& wanted);
  mx::array queue_layer(const Step& step, int layer, bool last, const mx::array& x,
                        const Batch& batch, std::vector<mx::array>& wanted);
  Outputs sample(const Step& step, const mx::array& x, std::span<const Segment> segments,
                 std::span<const mx::array> tokens, std::vector<mx::array>& wanted);

  // The work that was queued before the ticket's has let go of its KV once that is done.
  void passed(MlxThread::Ticket ticket);

  mx::array given_hidden(const Step& step) const;
  TokenRows read_tokens(const Step& step, const std::vector<mx::array>& tokens);
  // A slab's numbers, and the slab with them once they have been computed.
  mx::array pack(SeqId seq, const KvSlab& outline) const;
  KvSlab filled(const KvSlab& outline, const mx::array& packed) const;
  void queue_tees(const Step& step, int layer, std::vector<mx::array> due);
  static ItemResult read(const Output& output);

  const Model& model_;
  const ModelSpec& spec_;
  Retention retention_;
  DType kv_type_;
  std::shared_ptr<const KvCoder> coder_;  // null unless KV is q8
  MlxThread& thread_;
  Transformer transformer_;
  Sampler sampler_;
  std::map<SeqId, Sequence> sequences_;
  // MLX would copy a layer's whole KV to write to it while unfinished work holds it, and Metal lets
  // go a little after that work ends. So a layer waits for what followed its last use.
  std::vector<MlxThread::Ticket> kv_free_after_;  // [layers]
  std::optional<int> last_read_kv_;
  std::string fault_;
};

}  // namespace pd::mlx
