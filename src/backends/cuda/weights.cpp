#include "backends/cuda/weights.h"

#include <algorithm>

#include "backends/cuda/packing.h"
#include "base/system.h"

namespace pd::cuda {
namespace {

std::vector<const Matrix*> matrices_of(const Model& model) {
  std::vector<const Matrix*> all = {&model.embedding};
  if (!model.spec.tied_embeddings) all.push_back(&model.head);
  for (const LayerWeights& w : model.layers) {
    for (const Matrix* matrix : w.matrices()) all.push_back(matrix);
  }
  return all;
}

bool has_quantised(const Model& model) {
  return std::ranges::any_of(matrices_of(model), &Matrix::quantised);
}

DType plain_type(const Model& model) {
  return model.type() == DType::kF32 && has_quantised(model) ? DType::kF16 : model.type();
}

bool stored_alike(const Matrix& a, const Matrix& b) {
  if (!a.quantised || !b.quantised) return a.quantised == b.quantised;
  return a.quantised->scheme() == b.quantised->scheme();
}

// For `rows` rows like those of `like`, and without its data.
DeviceMatrix describe(const Matrix& like, int rows, DType type) {
  return {.type = type,
          .rows = rows,
          .cols = round_up(like.cols, kPad),
          .packed = like.quantised != nullptr,
          .scheme = like.quantised ? like.quantised->scheme() : Scheme()};
}

void copy_rows(const void* from, std::size_t row_bytes, int rows, void* to, std::size_t pitch) {
  check(cudaMemcpy2DAsync(to, pitch, from, row_bytes, row_bytes, rows, cudaMemcpyHostToDevice,
                          cudaStreamPerThread));
  check(cudaStreamSynchronize(cudaStreamPerThread));
}

void copy_bytes(const void* from, std::size_t bytes, void* to) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, cudaStreamPerThread));
  check(cudaStreamSynchronize(cudaStreamPerThread));
}

class Uploader {
 public:
  Uploader(DType type, std::vector<DeviceArray<>>& memory) : type_(type), memory_(memory) {}

  const float* vector(std::span<const float> values) {
    if (values.empty()) return nullptr;
    std::byte* data = allocate(values.size_bytes());
    copy_bytes(values.data(), values.size_bytes(), data);
    return reinterpret_cast<const float*>(data);
  }

  Projection stack(const std::vector<Matrix>& all) {
    Projection result;
    for (auto first = all.begin(); first != all.end();) {
      const auto end = std::find_if_not(
          first, all.end(), [&](const Matrix& next) { return stored_alike(*first, next); });
      DeviceMatrix& part = result.parts.emplace_back(join({first, end}, false));
      part.first_out = result.rows;
      result.rows += part.rows;
      first = end;
    }
    return {round_up(result.rows, kPad), round_up(all.front().cols, kPad), std::move(result.parts)};
  }

  Projection interleave(const Matrix& even, const Matrix& odd) {
    Projection result = {2 * round_up(even.rows, kPad), round_up(even.cols, kPad)};
    if (stored_alike(even, odd)) {
      result.parts = {join(std::array{even, odd}, true)};
    } else {
      result.parts = {join({&even, 1}, false), join({&odd, 1}, false)};
      result.parts[0].out_step = result.parts[1].out_step = 2;
      result.parts[1].first_out = 1;
    }
    return result;
  }

 private:
  // The driver rounds every allocation up to 2 MiB, so small tensors share blocks.
  std::byte* allocate(std::size_t bytes) {
    constexpr std::size_t kBlock = std::size_t{2} << 20;
    bytes = round_up<std::size_t>(bytes, 256);
    if (bytes > unused_.size()) {
      const std::size_t size = round_up(bytes, kBlock);
      unused_ = {memory_.emplace_back(device_zeros(size)).get(), size};
    }
    std::byte* memory = unused_.data();
    unused_ = unused_.subspan(bytes);
    return memory;
  }

  // Matrices that are stored alike, one below the other or with their rows in turn.
  DeviceMatrix join(std::span<const Matrix> all, bool in_turn) {
    int rows = 0;
    for (const Matrix& matrix : all) rows += matrix.rows;
    DeviceMatrix joined = describe(all.front(), rows, type_);
    // Each of those in turn has its own padding.
    std::byte* data = allocate(describe(all.front(), round_up(rows, 2 * kPad), type_).bytes());
    joined.data = data;
    if (joined.packed) {
      pack_into(data, joined, all, in_turn);
    } else {
      copy_into(data, joined.cols * size_of(type_), all, in_turn);
    }
    for (const Matrix& matrix : all) matrix.release({0, matrix.rows});
    return joined;
  }

  void pack_into(std::byte* data, const DeviceMatrix& joined, std::span<const Matrix> all,
                 bool in_turn) {
    const auto decode = [&](int row, CodedRow& out) {
      if (in_turn) return all[row % 2].quantised->decode(row / 2, out);
      auto matrix = all.begin();
      for (; row >= matrix->rows; ++matrix) row -= matrix->rows;
      matrix->quantised->decode(row, out);
    };
    pack(joined, decode, pool_, staging_.fit<std::byte>(joined.bytes()));
    copy_bytes(staging_.data(), joined.bytes(), data);
  }

  void copy_into(std::byte* data, std::size_t pitch, std::span<const Matrix> all, bool in_turn) {
    for (const Matrix& matrix : all) {
      const std::size_t row_bytes = matrix.cols * size_of(type_);
      const std::byte* from = matrix.data;
      if (matrix.type != type_) {
        from = staging_.fit<std::byte>(matrix.rows * row_bytes);
        convert(matrix.data, matrix.type, staging_.data(), type_,
                static_cast<std::size_t>(matrix.rows) * matrix.cols);
      }
      copy_rows(from, row_bytes, matrix.rows, data, in_turn ? 2 * pitch : pitch);
      data += in_turn ? pitch : matrix.rows * pitch;
    }
  }

  DType type_;
  std::vector<DeviceArray<>>& memory_;
  std::span<std::byte> unused_;  // the rest of the newest block
  Buffer staging_;
  ThreadPool pool_{usable_cores()};
};

}  // namespace

DeviceWeights::DeviceWeights(const Model& model)
    : any_packed(has_quantised(model)), type(plain_type(model)) {
  Uploader upload(type, memory_);
  embedding = upload.stack({model.embedding});
  head = model.spec.tied_embeddings ? embedding : upload.stack({model.head});
  final_norm = upload.vector(model.final_norm);
  frequencies = upload.vector(model.spec.ropes.front().frequencies);
  for (const LayerWeights& w : model.layers) {
    std::vector<float> bias = w.attention.q_bias;
    bias.insert(bias.end(), w.attention.k_bias.begin(), w.attention.k_bias.end());
    bias.insert(bias.end(), w.attention.v_bias.begin(), w.attention.v_bias.end());
    layers.push_back({.attention_norm = upload.vector(w.mixer_norm),
                      .qkv = upload.stack({w.attention.q, w.attention.k, w.attention.v}),
                      .bias = upload.vector(bias),
                      .q_norm = upload.vector(w.attention.q_norm),
                      .k_norm = upload.vector(w.attention.k_norm),
                      .out = upload.stack({w.attention.out}),
                      .mlp_norm = upload.vector(w.feed_forward_norm),
                      .gate_up = upload.interleave(w.mlp.gate, w.mlp.up),
                      .down = upload.stack({w.mlp.down})});
  }
}

std::size_t DeviceWeights::bytes_for(const Model& model) {
  const DType type = plain_type(model);
  std::size_t bytes = 0;
  for (const Matrix* matrix : matrices_of(model))
    bytes += describe(*matrix, matrix->rows, type).bytes();
  return bytes;
}

}  // namespace pd::cuda
