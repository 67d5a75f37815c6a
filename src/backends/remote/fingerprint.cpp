#include "backends/remote/fingerprint.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <new>

#include "base/random.h"
#include "base/thread_pool.h"

namespace pd::remote {
namespace {

constexpr std::size_t kTaskBytes = 8 << 20;

// The loops over a run have a fixed length and no branches, so that the compiler uses vectors.
constexpr int kRun = 64;
using Halves = std::vector<std::uint16_t>;  // a row, and zeros up to a whole number of runs

constexpr std::int16_t kLeastNormalF16 = 0x3880;  // 2^-14, as a bf16

void bf16_to_common(Halves& row) {
  for (std::size_t first = 0; first < row.size(); first += kRun) {
    std::uint16_t* run = &row[first];
    for (int i = 0; i < kRun; ++i) {
      run[i] &= -(static_cast<std::int16_t>(run[i] & 0x7FFF) > kLeastNormalF16);
    }
  }
}

// Right for all that bf16_to_common keeps. Returns whether any of those had to be rounded.
bool f16_to_bf16(Halves& row) {
  std::uint16_t used = 0;
  for (std::size_t first = 0; first < row.size(); first += kRun) {
    std::uint16_t* run = &row[first];
    for (int i = 0; i < kRun; ++i) {
      const std::uint16_t size = run[i] & 0x7FFF;
      const std::uint16_t raised = size + 3 + (size >> 3 & 1);
      used |= size & -(static_cast<std::int16_t>(size) >= 0x400);
      run[i] = (run[i] & 0x8000) | ((raised >> 3) + (112 << 7));
    }
  }
  return (used & 7) != 0;
}

DType digits_of_f32(const std::byte* row, int count) {
  std::uint32_t used = 0;
  for (int first = 0; first < count; first += kRun) {
    std::array<std::uint32_t, kRun> run = {};
    std::memcpy(run.data(), row + 4 * first, 4 * std::min(kRun, count - first));
    for (const std::uint32_t bits : run) used |= bits;
  }
  return (used & 0x1FFF) != 0 ? DType::kF32 : (used & 0xFFFF) != 0 ? DType::kF16 : DType::kBF16;
}

// A tensor's hash is the sum of these, so rows may be hashed in any order.
std::uint64_t row_hash(const void* data, std::size_t bytes, int row) {
  return random_bits(XXH3_64bits(data, bytes), row);
}

DType more_digits(DType a, DType b) { return a == DType::kF32 || b == DType::kBF16 ? a : b; }

Fingerprint hash_plain(const Matrix& tensor, Range rows) {
  Fingerprint sum;
  Halves halves(round_up(tensor.cols, kRun));
  for (int row = rows.begin; row < rows.end; ++row) {
    const auto hash_halves = [&] { return row_hash(halves.data(), 2 * tensor.cols, row); };
    sum.stored += row_hash(tensor.row(row), tensor.row_bytes(), row);
    if (tensor.type == DType::kF32) {
      sum.needs = more_digits(sum.needs, digits_of_f32(tensor.row(row), tensor.cols));
      tensor.read_row(row, halves.data(), DType::kF16);
      sum.as_f16 += hash_halves();
      tensor.read_row(row, halves.data(), DType::kBF16);
      sum.as_bf16 += hash_halves();
    } else {
      tensor.read_row(row, halves.data(), tensor.type);
      if (tensor.type == DType::kF16 && f16_to_bf16(halves)) sum.needs = DType::kF16;
    }
    bf16_to_common(halves);
    sum.common += hash_halves();
  }
  return sum;
}

Fingerprint hash_quantised(const Matrix& tensor, Range rows) {
  const Quantised& source = *tensor.quantised;
  const std::size_t code_bytes = std::size_t{1} * tensor.cols * source.scheme().bits / 8;
  CodedRow coded(source.scheme(), tensor.cols);
  Fingerprint sum;
  for (int row = rows.begin; row < rows.end; ++row) {
    // A format keeps a row's factors either among its codes, or all apart.
    if (const std::span<const std::byte> bytes = source.stored(row); bytes.size() > code_bytes) {
      sum.stored += row_hash(bytes.data(), bytes.size(), row);
      continue;
    }
    source.decode(row, coded);
    const auto hash = [](const auto& part) { return XXH3_64bits(part.data(), part.size()); };
    const std::array parts = {hash(coded.codes), hash(coded.scales), hash(coded.mins),
                              hash(coded.group_scales), hash(coded.group_mins)};
    sum.stored += row_hash(parts.data(), sizeof parts, row);
  }
  return sum;
}

}  // namespace

void Fingerprint::add(const Fingerprint& part, std::size_t index) {
  stored += random_bits(part.stored, index);
  common += random_bits(part.common, index);
  as_bf16 += random_bits(part.as_bf16, index);
  as_f16 += random_bits(part.as_f16, index);
  needs = more_digits(needs, part.needs);
}

std::vector<Fingerprint> fingerprints(std::span<const Matrix> tensors, int threads) {
  struct Task {
    std::size_t tensor;
    Range rows;
    Fingerprint sum;
  };
  std::vector<Task> tasks;
  std::size_t bytes = 0;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const Matrix& tensor = tensors[index];
    const int step = static_cast<int>(ceil_div(kTaskBytes, tensor.row_bytes()));
    for (int row = 0; row < tensor.rows; row += step) {
      tasks.push_back({index, {row, std::min(row + step, tensor.rows)}});
    }
    bytes += tensor.bytes();
  }

  std::atomic<bool> out_of_memory = false;
  ThreadPool pool(static_cast<int>(std::min<std::size_t>(threads, ceil_div(bytes, kTaskBytes))));
  pool.run(static_cast<int>(tasks.size()), [&](int index, int /*thread*/) {
    Task& task = tasks[index];
    const Matrix& tensor = tensors[task.tensor];
    try {
      task.sum = (tensor.quantised ? hash_quantised : hash_plain)(tensor, task.rows);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
    tensor.release(task.rows);
  });
  if (out_of_memory) throw std::bad_alloc();

  std::vector<Fingerprint> all(tensors.size());
  for (const auto& [tensor, rows, part] : tasks) {
    Fingerprint& sum = all[tensor];
    sum = {sum.stored + part.stored, sum.common + part.common, sum.as_bf16 + part.as_bf16,
           sum.as_f16 + part.as_f16, more_digits(sum.needs, part.needs)};
  }
  return all;
}

}  // namespace pd::remote
