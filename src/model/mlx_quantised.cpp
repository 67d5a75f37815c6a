#include "model/mlx_quantised.h"

#include <fmt/format.h>

#include <cstring>

#include "model/bit_stream.h"

namespace pd {
namespace {

class MlxQuantised : public Quantised {
 public:
  MlxQuantised(const Scheme& scheme, std::span<const std::byte> codes, const MappedFile& file,
               const Matrix& scales, const Matrix& biases)
      : Quantised(scheme, fmt::format("mlx{}", scheme.bits)),
        codes_(codes),
        row_bytes_(codes.size() / scales.rows),
        file_(file),
        scales_(scales),
        biases_(biases) {}

  void decode(int row, CodedRow& out) const override {
    unpack_codes(stored(row).data(), scheme().bits, out.codes);
    std::memcpy(out.scales.data(), scales_.row(row), out.scales.size());
    std::memcpy(out.mins.data(), biases_.row(row), out.mins.size());
  }

  std::span<const std::byte> stored(int row) const override {
    return codes_.subspan(row * row_bytes_, row_bytes_);
  }

  void release(Range rows) const override {
    file_.release(codes_.subspan(rows.begin * row_bytes_, rows.size() * row_bytes_));
    scales_.release(rows);
    biases_.release(rows);
  }

 private:
  std::span<const std::byte> codes_;
  std::size_t row_bytes_;
  const MappedFile& file_;
  Matrix scales_;
  Matrix biases_;
};

}  // namespace

std::unique_ptr<Quantised> make_mlx_quantised(const Scheme& scheme,
                                              std::span<const std::byte> codes,
                                              const MappedFile& file, const Matrix& scales,
                                              const Matrix& biases) {
  return std::make_unique<MlxQuantised>(scheme, codes, file, scales, biases);
}

}  // namespace pd
