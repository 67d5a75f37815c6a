// weight = scale * (code - zero) is the affine scale * code + min. With 16-bit scales, f32 holds
// the min, the product and their sum exactly; and if the zero is a power of two, the scales' own
// type holds the min.

#include <fmt/format.h>

#include "model/bit_stream.h"
#include "model/encodings/decoders.h"

namespace pd::encodings {
namespace {

struct Layout {
  int rows = 0;
  int cols = 0;
  int bits = 0;
  int group = 0;

  int groups() const { return ceil_div(cols, group); }
  int centre() const { return 1 << (bits - 1); }
};

// Field `index` of a bit stream whose word i is the tensor's word first + i * stride.
int field_of(const Tensor& tensor, std::size_t first, std::size_t stride, int bits, int index) {
  const int word = index * bits / 32;
  const int shift = index * bits % 32;
  std::uint64_t both = tensor.word(first + word * stride);
  if (shift + bits > 32) both |= std::uint64_t{tensor.word(first + (word + 1) * stride)} << 32;
  return static_cast<int>(both >> shift & ((1U << bits) - 1));
}

// What GPTQ and AWQ share. The zeros are [groups, rows * bits / 32], with a bit stream along each
// row, and the scales are [groups, rows].
struct Transposed : Layout {
  const Tensor& codes;
  const Tensor& zeros;
  const Tensor& scales;
  int zero_offset = 0;

  float scale(int row, std::size_t index) const { return scales.number(index * rows + row); }
  int zero_at(int place, std::size_t index) const {
    return (field_of(zeros, index * (rows * bits / 32), 1, bits, place) + zero_offset) %
           (1 << bits);
  }
  // Every row lies on every page.
  void release(Range part) const {
    if (part.end < rows) return;
    for (const Tensor* tensor : {&codes, &zeros, &scales}) tensor->release({0, 1}, 1);
  }
};

// The codes are [cols * bits / 32, rows], with a bit stream down each column.
struct Gptq : Transposed {
  void read_codes(int row, std::span<std::uint8_t> out) const {
    std::vector<std::uint32_t> words(cols / 32 * bits);
    for (std::size_t i = 0; i < words.size(); ++i) words[i] = codes.word(i * rows + row);
    unpack_codes(std::as_bytes(std::span(words)).data(), bits, out);
  }
  int zero(int row, std::size_t index) const { return zero_at(row, index); }
};

// The codes are [cols, rows / 8], and a word of codes or of zeros has its even rows first.
struct Awq : Transposed {
  static int place_of(int row) { return row / 8 * 8 + row % 2 * 4 + row % 8 / 2; }

  void read_codes(int row, std::span<std::uint8_t> out) const {
    const int place = place_of(row);
    const std::byte* column = &codes.bytes[place / 2];
    const std::size_t stride = rows / 2;
    for (std::size_t col = 0; col < out.size(); ++col) {
      out[col] = static_cast<std::uint8_t>(column[col * stride]) >> place % 2 * 4 & 15;
    }
  }
  int zero(int row, std::size_t index) const { return zero_at(place_of(row), index); }
};

// Codes and any zeros are signed bytes, or bit streams in words: along each row for the codes, and
// down each column of a matrix for the zeros.
struct Compressed : Layout {
  const Tensor& codes;
  const Tensor* zeros;
  ScaleGrid scales;
  int rows_each = 0;

  void read_codes(int row, std::span<std::uint8_t> out) const {
    unpack_codes(&codes.bytes[codes.bytes.size() / rows * row], bits, out);
    if (codes.dtype != "I8") return;
    for (std::uint8_t& code : out) code ^= 128;
  }
  float scale(int row, int index) const { return scales.at(row, index * group); }
  int zero(int row, int index) const {
    if (!zeros) return centre();
    if (zeros->dtype == "I8") {
      return centre() + static_cast<std::int8_t>(zeros->bytes[scales.index(row, index * group)]);
    }
    const std::size_t words_down = ceil_div(rows_each * bits, 32);
    return field_of(*zeros, row / rows_each * words_down * groups() + index, groups(), bits,
                    row % rows_each);
  }
  void release(Range part) const {
    codes.release(part, rows);
    scales.release(part);
  }
};

template <class Format>
class Integers : public Quantised {
 public:
  Integers(const Scheme& scheme, const std::string& name, const Format& format)
      : Quantised(scheme, name), format_(format) {}

  void decode(int row, CodedRow& out) const override {
    format_.read_codes(row, out.codes);
    const DType type = scheme().scale_type;
    for (int col = 0, block = 0; col < format_.cols; col += scheme().block, ++block) {
      const float scale = format_.scale(row, col / format_.group);
      convert(&scale, DType::kF32, &out.scales[block * size_of(type)], type, 1);
      if (!scheme().affine) continue;
      const float min = scale * static_cast<float>(-format_.zero(row, col / format_.group));
      convert(&min, DType::kF32, &out.mins[block * size_of(type)], type, 1);
    }
  }

  void release(Range rows) const override { format_.release(rows); }

 private:
  Format format_;
};

bool is_symmetric(const auto& format) {
  for (int index = 0; index < format.groups(); ++index) {
    for (int row = 0; row < format.rows; ++row) {
      if (format.zero(row, index) != format.centre()) return false;
    }
  }
  return true;
}

template <class Format>
std::unique_ptr<Quantised> make_integers(const Tensors& tensors, const char* name,
                                         const Format& format, const Tensor& scales,
                                         bool symmetric) {
  const DType stored = tensors.float_type(scales);
  const int block = block_within(format.cols, format.group);
  Scheme scheme = affine_scheme(format.bits, block, symmetric ? stored : DType::kF32);
  if (!scheme.supported()) {
    tensors.refuse(
        format.codes,
        fmt::format("has {} columns of {} bits in groups of {}, and only multiples of 32 "
                    "are read, at 2 to 6 or 8 bits; use another release of the model",
                    format.cols, format.bits, format.group));
  }
  if (const Scheme bare = symmetric_scheme(format.bits);
      block == bare.block && scheme.scale_type == bare.scale_type && bare.supported()) {
    scheme = bare;
  }
  return std::make_unique<Integers<Format>>(scheme, fmt::format("{}{}", name, format.bits), format);
}

const Tensor& require_words(const Tensors& tensors, const std::string& name,
                            const std::vector<int>& shape) {
  const Tensor& tensor = tensors.require(name, shape);
  if (tensor.dtype != "I32") tensors.refuse_type(tensor);
  return tensor;
}

// If `cols` columns are packed into the words along one axis.
int bits_along(const Tensors& tensors, const Tensor& codes, std::size_t axis, int cols) {
  for (int bits = 1; bits <= 8 && cols % 32 == 0 && axis < codes.shape.size(); ++bits) {
    if (codes.shape[axis] == cols / 32 * bits) return bits;
  }
  tensors.refuse(codes,
                 fmt::format("does not hold {} columns in whole runs of 32; use the matching "
                             "config, or another release of the model",
                             cols));
}

// With act-order, a tensor gives each column's group, and groups are scattered.
void require_groups_in_order(const Tensors& tensors, const std::string& name,
                             const Layout& layout) {
  const Tensor* order = tensors.find(name);
  if (!order) return;
  require_words(tensors, name, {layout.cols});
  for (int col = 0; col < layout.cols && !order->file->is_stand_in(); ++col) {
    if (order->word(col) == col / layout.group) continue;
    tensors.refuse(*order,
                   "shows act-order (desc_act), which is not supported; use a release without "
                   "it, or a GGUF file");
  }
}

std::unique_ptr<Quantised> read_gptq_or_awq(const Tensors& tensors, const Tensor& codes,
                                            const std::string& module, const Shape& shape,
                                            const Settings& settings) {
  const int rows = shape.rows();
  const int cols = shape.cols();
  const bool awq = !codes.shape.empty() && codes.shape[0] == cols;
  const int bits = awq ? 4 : bits_along(tensors, codes, 0, cols);
  const Tensor& scales = tensors.require(module + ".scales");
  const Layout layout = {rows, cols, bits,
                         scales.shape.empty() ? 0 : span_of(cols, scales.shape[0])};
  if (layout.group == 0 || rows * bits % 32 != 0 || shape.matrices() > 1) {
    tensors.refuse(
        codes, "is laid out neither as GPTQ nor as AWQ's gemm; use another release of the model");
  }
  const Transposed stored = {
      layout,
      require_words(tensors, codes.name, {awq ? cols : cols / 32 * bits, awq ? rows / 8 : rows}),
      require_words(tensors, module + ".qzeros", {layout.groups(), rows * bits / 32}),
      tensors.require(scales.name, {layout.groups(), rows}),
      !awq && settings.gptq_zeros_less_one ? 1 : 0};
  require_groups_in_order(tensors, module + ".g_idx", layout);
  const Gptq gptq = {stored};
  if (awq) return make_integers(tensors, "awq", Awq{stored}, scales, is_symmetric(gptq));
  return make_integers(tensors, "gptq", gptq, scales, is_symmetric(gptq));
}

std::unique_ptr<Quantised> read_compressed(const Tensors& tensors, const Tensor& codes,
                                           const std::string& name, const Shape& shape) {
  const int cols = shape.cols();
  const bool bytes = codes.dtype == "I8";
  const int bits = bytes ? 8 : bits_along(tensors, codes, shape.sizes.size() - 1, cols);
  tensors.require(codes.name, shape.with_cols(bytes ? cols : cols / 32 * bits));
  const ScaleGrid scales(tensors, tensors.require(name + "_scale"), shape);
  const Layout layout = {shape.rows(), cols, bits, scales.tile_cols()};
  const Tensor* zeros = tensors.find(name + "_zero_point");
  if (zeros && zeros->dtype == "I8") {
    const std::vector<std::uint64_t>& sizes = scales.tensor().shape;
    tensors.require(zeros->name, {sizes.begin(), sizes.end()});
  } else if (zeros) {
    require_words(tensors, zeros->name,
                  shape.with(ceil_div(shape.rows_each() * bits, 32), layout.groups()));
  }
  require_groups_in_order(tensors, name + "_g_idx", layout);
  const Compressed format = {layout, codes, zeros, scales, shape.rows_each()};
  return make_integers(tensors, "int", format, scales.tensor(), !zeros || is_symmetric(format));
}

}  // namespace

std::unique_ptr<Quantised> find_integers(const Tensors& tensors, const std::string& name,
                                         const Shape& shape, const Settings& settings) {
  const Tensor* codes = find_codes(tensors, name);
  if (!codes) return nullptr;
  if (codes->name.ends_with(".qweight")) {
    return read_gptq_or_awq(tensors, *codes, module_of(name), shape, settings);
  }
  const bool packed = codes->dtype == "I32" && codes->name != name;
  if (!packed && (codes->dtype != "I8" || !tensors.find(name + "_scale"))) return nullptr;
  return read_compressed(tensors, *codes, name, shape);
}

}  // namespace pd::encodings
