#include "backends/cuda/uploader.h"

#include <algorithm>

#include "backends/cuda/packing.h"

namespace pd::cuda {
namespace {

void copy_rows(const void* from, std::size_t row_bytes, int rows, void* to, std::size_t pitch) {
  check(cudaMemcpy2DAsync(to, pitch, from, row_bytes, row_bytes, rows, cudaMemcpyDefault,
                          cudaStreamPerThread));
  check(cudaStreamSynchronize(cudaStreamPerThread));
}

void copy_bytes(const void* from, std::size_t bytes, void* to) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, cudaStreamPerThread));
  check(cudaStreamSynchronize(cudaStreamPerThread));
}

int rows_of(const Uploader::Matrices& all) {
  int rows = 0;
  for (const Matrix* matrix : all) rows += matrix->rows;
  return rows;
}

Projection::Source alone(const Uploader::Matrices& each) {
  Projection::Source source;
  for (const Matrix* matrix : each) source.experts.push_back({matrix});
  return source;
}

}  // namespace

std::vector<const Matrix*> Projection::host_matrices() const {
  std::vector<const Matrix*> all;
  for (const Source& source : on_host)
    all.insert(all.end(), source.experts.front().begin(), source.experts.front().end());
  return all;
}

bool stored_alike(const Matrix& a, const Matrix& b) {
  if (!a.quantised || !b.quantised) return a.quantised == b.quantised;
  return a.quantised->scheme() == b.quantised->scheme();
}

DeviceMatrix describe(const Matrix& like, int rows, DType type) {
  return {.type = type,
          .rows = rows,
          .cols = round_up(like.cols, kPad),
          .packed = like.quantised != nullptr,
          .scheme = like.quantised ? like.quantised->scheme() : Scheme()};
}

const float* Uploader::vector(std::span<const float> values) {
  if (values.empty()) return nullptr;
  std::byte* data = allocate(values.size_bytes());
  copy_bytes(values.data(), values.size_bytes(), data);
  return reinterpret_cast<const float*>(data);
}

Projection Uploader::stack(const Matrices& all, Where where) {
  Projection result = {round_up(rows_of(all), kPad), round_up(all.front()->cols, kPad)};
  int done = 0;
  for (auto first = all.begin(); first != all.end();) {
    const auto end = std::find_if_not(
        first, all.end(), [&](const Matrix* next) { return stored_alike(**first, *next); });
    const Matrices alike(first, end);
    const int rows = end == all.end() ? result.rows - done : rows_of(alike);
    add_part(result, {{alike}}, rows, type_, where).first_out = done;
    done += rows;
    first = end;
  }
  return result;
}

Projection Uploader::stack_in_f32(const Matrices& plain) {
  Projection result = {round_up(rows_of(plain), kPad), round_up(plain.front()->cols, kPad)};
  add_part(result, {{plain}}, result.rows, DType::kF32, Where::kCard);
  return result;
}

Projection Uploader::of_experts(const Matrices& each, Where where) {
  Projection result = {round_up(each.front()->rows, kPad), round_up(each.front()->cols, kPad)};
  add_part(result, alone(each), result.rows, type_, where);
  return result;
}

Projection Uploader::interleave(const Matrices& even, const Matrices& odd, Where where) {
  Projection result = {2 * round_up(even.front()->rows, kPad), round_up(even.front()->cols, kPad)};
  if (stored_alike(*even.front(), *odd.front())) {
    std::vector<Matrices> experts(even.size());
    for (std::size_t i = 0; i < even.size(); ++i) experts[i] = {even[i], odd[i]};
    add_part(result, {experts, true}, result.rows, type_, where);
    return result;
  }
  for (const Matrices* each : {&even, &odd}) {
    DeviceMatrix& part = add_part(result, alone(*each), result.rows / 2, type_, where);
    part.out_step = 2;
    part.first_out = each == &odd ? 1 : 0;
  }
  return result;
}

// The driver rounds every allocation up to 2 MiB, so small tensors share blocks.
std::byte* Uploader::allocate(std::size_t bytes) {
  constexpr std::size_t kBlock = std::size_t{2} << 20;
  bytes = round_up(bytes, kAlignment);
  if (bytes > unused_.size()) {
    const std::size_t size = round_up(bytes, kBlock);
    unused_ = {memory_.emplace_back(device_zeros(size)).get(), size};
  }
  std::byte* memory = unused_.data();
  unused_ = unused_.subspan(bytes);
  return memory;
}

// Zeros fill up the `rows`.
DeviceMatrix& Uploader::add_part(Projection& projection, const Projection::Source& source, int rows,
                                 DType type, Where where) {
  const auto& [experts, in_turn] = source;
  DeviceMatrix& joined = projection.parts.emplace_back(describe(*experts[0][0], rows, type));
  joined.expert_bytes = joined.bytes();
  if (where == Where::kHost) {
    projection.on_host.push_back(source);
    return joined;
  }
  std::byte* data = allocate(experts.size() * joined.expert_bytes);
  joined.data = data;
  if (joined.packed) {
    pack_into(data, joined, experts, in_turn);
    return joined;
  }
  for (const Matrices& all : experts) {
    copy_into(data, joined, all, in_turn);
    for (const Matrix* matrix : all) matrix->release({0, matrix->rows});
    data += joined.expert_bytes;
  }
  return joined;
}

void Uploader::pack_into(std::byte* data, DeviceMatrix joined, const std::vector<Matrices>& experts,
                         bool in_turn) {
  constexpr int kPieceBytes = 16 << 20;
  constexpr std::size_t kPiecesOnTheirWay = 2;
  const int real_rows = rows_of(experts.front());
  const int expert_rows = joined.strips() * kStripRows;
  joined.rows = static_cast<int>(experts.size()) * expert_rows;
  const auto decode = [&](int row, CodedRow& out) {
    auto matrix = experts[row / expert_rows].begin();
    row %= expert_rows;
    if (row >= real_rows) return false;
    if (in_turn) {
      matrix += row % 2;
      row /= 2;
    }
    for (; row >= (*matrix)->rows; ++matrix) row -= (*matrix)->rows;
    (*matrix)->quantised->decode(row, out);
    return true;
  };

  const PatchLayout layout = joined.layout();
  const int at_once = std::max(kPieceBytes / layout.strip, 1);
  for (int first = 0; first < joined.strips(); first += at_once) {
    const Range strips = {first, std::min(first + at_once, joined.strips())};
    const std::size_t bytes = layout.offset(strips.size(), 0);
    if (pieces_.size() == kPiecesOnTheirWay) {
      check(cudaEventSynchronize(pieces_.front().sent.get()));
      pieces_.pop_front();
    }
    Piece& piece = pieces_.emplace_back(pinned_->take(bytes));
    pack(joined, strips, decode, pool_, piece.pinned.get());
    check(cudaMemcpyAsync(data + layout.offset(first, 0), piece.pinned.get(), bytes,
                          cudaMemcpyDefault, stream_.get()));
    piece.sent = record(stream_.get());
  }
  for (const Matrices& all : experts) {
    for (const Matrix* matrix : all) matrix->release({0, matrix->rows});
  }
}

void Uploader::copy_into(std::byte* data, const DeviceMatrix& joined, const Matrices& all,
                         bool in_turn) {
  const std::size_t pitch = joined.cols * size_of(joined.type);
  for (const Matrix* matrix : all) {
    const std::size_t row_bytes = matrix->cols * size_of(joined.type);
    const std::byte* from = matrix->data;
    if (matrix->type != joined.type) {
      from = staging_.fit<std::byte>(matrix->rows * row_bytes);
      convert(matrix->data, matrix->type, staging_.data(), joined.type,
              static_cast<std::size_t>(matrix->rows) * matrix->cols);
    }
    copy_rows(from, row_bytes, matrix->rows, data, in_turn ? 2 * pitch : pitch);
    data += in_turn ? pitch : matrix->rows * pitch;
  }
}

}  // namespace pd::cuda
