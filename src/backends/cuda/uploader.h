#pragma once

#include <deque>
#include <span>
#include <vector>

#include "backends/cuda/kernels/matrix.h"
#include "backends/cuda/resources.h"
#include "base/buffer.h"
#include "base/system.h"
#include "base/thread_pool.h"
#include "model/matrix.h"

namespace pd::cuda {

// Matrices with one input, as one. It has several parts only if they are stored differently, and
// between them they have every row, those of the padding too.
struct Projection {
  // What a part is made from: each expert's matrices, one below the other or with their rows in
  // turn.
  struct Source {
    std::vector<std::vector<const Matrix*>> experts;
    bool in_turn = false;
  };

  int rows = 0;  // both are multiples of kPad
  int cols = 0;
  std::vector<DeviceMatrix> parts;
  // [parts] if the weights lie on the host. The parts then hold them only while they are streamed.
  std::vector<Source> on_host;

  DType type() const { return parts.front().type; }
  // Those of its first expert, in the order of their results.
  std::vector<const Matrix*> host_matrices() const;
};

inline constexpr std::size_t kAlignment = 256;  // of a matrix

bool stored_alike(const Matrix& a, const Matrix& b);

// For `rows` rows like those of `like`, and without its data.
DeviceMatrix describe(const Matrix& like, int rows, DType type);

// Copies weights to the current device, into `memory`. Quantised ones are packed, and the rest
// become `type`. Everything throws Error.
class Uploader {
 public:
  using Matrices = std::vector<const Matrix*>;

  Uploader(DType type, std::vector<DeviceArray<>>& memory) : type_(type), memory_(memory) {}
  ~Uploader() { cudaStreamSynchronize(stream_.get()); }

  // Waits until everything has arrived.
  void finish() const { check(cudaStreamSynchronize(stream_.get())); }

  // Null if it is empty. Zeros follow it, to a multiple of kPad.
  const float* vector(std::span<const float> values);

  enum class Where { kCard, kHost };

  // One below the other.
  Projection stack(const Matrices& all, Where where = Where::kCard);
  Projection stack_in_f32(const Matrices& plain);

  // These two take a matrix for each expert, all stored alike, or just one.
  Projection of_experts(const Matrices& each, Where where = Where::kCard);
  Projection interleave(const Matrices& even, const Matrices& odd, Where where);

  // The next matrices go into that memory, which may be pinned, while it lasts.
  void use(std::span<std::byte> zeros) { unused_ = zeros; }

 private:
  std::byte* allocate(std::size_t bytes);
  DeviceMatrix& add_part(Projection& projection, const Projection::Source& source, int rows,
                         DType type, Where where);
  void pack_into(std::byte* data, DeviceMatrix joined, const std::vector<Matrices>& experts,
                 bool in_turn);
  void copy_into(std::byte* data, const DeviceMatrix& joined, const Matrices& all, bool in_turn);

  DType type_;
  std::vector<DeviceArray<>>& memory_;
  std::span<std::byte> unused_;  // the rest of the newest block
  Buffer staging_;
  // One piece of a matrix is packed while those before are on their way.
  struct Piece {
    std::shared_ptr<std::byte> pinned;
    Event sent;
  };
  std::shared_ptr<PinnedPool> pinned_ = std::make_shared<PinnedPool>();
  std::deque<Piece> pieces_;
  Stream stream_ = make_stream();
  ThreadPool pool_{usable_cores()};
};

}  // namespace pd::cuda
