#include <algorithm>
#include <climits>
#include <cstring>
#include <set>

#include "base/buffer.h"
#include "base/thread_pool.h"
#include "model/gguf/architectures.h"
#include "model/gguf/file.h"
#include "model/gguf/gguf.h"
#include "model/gguf/settings.h"

namespace pd::gguf {
namespace {

// Where the rows of a tensor lie. Llama's queries and keys have the two halves of each head
// interleaved, so that RoPE's pairs are neighbours.
struct RowOrder {
  int head = 1;               // the rows of an interleaved head; 1 if they are in order
  int first_value = INT_MAX;  // the rows of values, in a merged tensor, are in order

  int stored_row(int row) const {
    if (row >= first_value) return row;
    const int within = row % head;
    return row - within + (2 * within < head ? 2 * within : 2 * within - head + 1);
  }
};

// Quantised rows, decoded from where the file has them. Any `scales` share the rows out evenly.
class Blocks : public Quantised {
 public:
  Blocks(const Tensor& tensor, RowOrder order, std::vector<float> scales)
      : Quantised(tensor.type->scheme, std::string(tensor.type->name)),
        tensor_(tensor),
        row_bytes_(tensor.type->row_bytes(tensor.shape.back())),
        order_(order),
        scales_(std::move(scales)) {}

  void decode(int row, CodedRow& out) const override {
    tensor_.type->decode(reinterpret_cast<const std::uint8_t*>(blocks(row).data()), out);
    if (scales_.empty()) return;
    const std::size_t rows_each = tensor_.bytes.size() / row_bytes_ / scales_.size();
    out.set_row_scale(scales_[order_.stored_row(row) / rows_each]);
  }

  // With scales apart, a row's blocks do not identify it.
  std::span<const std::byte> stored(int row) const override {
    return scales_.empty() ? blocks(row) : std::span<const std::byte>();
  }

  void release(Range rows) const override {
    const std::size_t begin = rows.begin - rows.begin % order_.head;
    const std::size_t end = round_up(rows.end, order_.head);
    tensor_.file->release(tensor_.bytes.subspan(begin * row_bytes_, (end - begin) * row_bytes_));
  }

 private:
  std::span<const std::byte> blocks(int row) const {
    return tensor_.bytes.subspan(order_.stored_row(row) * row_bytes_, row_bytes_);
  }

  const Tensor& tensor_;
  std::size_t row_bytes_;
  RowOrder order_;
  std::vector<float> scales_;
};

class Source : public TensorSource {
 public:
  Source(const std::filesystem::path& path, const ModelSpec& spec, int threads, const MapFile& map)
      : parts_(path, map),
        architecture_(architecture_of(parts_.first().metadata())),
        threads_(threads) {
    if (architecture_.longrope) {
      read_.insert({"rope_factors_long.weight", "rope_factors_short.weight"});
    }
    for (int layer = 0; layer < spec.layer_count(); ++layer) {
      if (const auto* attention = std::get_if<AttentionSpec>(&spec.layers[layer].mixer)) {
        describe(fmt::format("blk.{}.attn_", layer), *attention);
      }
    }
    skip_drafting_layers(spec.layer_count());
    parts_.first().release_header();
  }

  bool has(const std::string& name) const override { return parts_.tensors().contains(name); }

  std::vector<int> stored_shape(const std::string& name) const override {
    return has(name) ? parts_.tensors().at(name).shape : std::vector<int>();
  }

  Matrix get(const std::string& name, const std::vector<int>& shape) override {
    const auto found = orders_.find(name);
    const RowOrder order = found == orders_.end() ? RowOrder() : found->second;
    read_.insert(name);
    std::vector<int> in_file = shape;
    if (const auto spare = spare_rows_.find(name); spare != spare_rows_.end()) {
      in_file.front() += spare->second;
    }
    const Tensor& tensor = parts_.require(name, in_file);
    const int rows = rows_in(shape);
    if (tensor.type->decode) {
      std::vector<float> scales;
      if (tensor.type->scheme.microscaled()) scales = take_scales(name, in_file);
      blocks_.push_back(std::make_unique<Blocks>(tensor, order, std::move(scales)));
      return Matrix::of(*blocks_.back(), rows, shape.back());
    }
    const DType type = tensor.type->scheme.scale_type;
    if (order.head > 1 && !tensor.file->is_stand_in()) {
      return {type, rows, shape.back(), copy_in_order(tensor, order)};
    }
    return {type, rows, shape.back(), tensor.bytes.data(), tensor.file};
  }

  void check_files() const override { parts_.check_files(); }
  std::string stamp() const override { return parts_.stamp(); }

  void refuse_unread() const override {
    for (const auto& [name, tensor] : parts_.tensors()) {
      if (read_.contains(name)) continue;
      check_files();
      parts_.first().metadata().refuse("the tensor " + excerpt(name), "use another model");
    }
  }

 private:
  // Those after the model's own predict further tokens.
  void skip_drafting_layers(int first) {
    const int end = first + Settings(parts_).drafting_layers();
    for (int layer = first; layer < end; ++layer) {
      const std::string prefix = fmt::format("blk.{}.", layer);
      for (const auto& [name, tensor] : parts_.tensors()) {
        if (name.starts_with(prefix)) read_.emplace(name);
      }
    }
  }

  // Notes which of a layer's tensors are out of order, and which the model will not ask for.
  void describe(const std::string& prefix, const AttentionSpec& attention) {
    if (architecture_.interleaved) {
      for (const char* part : {".weight", ".bias"}) {
        orders_[prefix + "q" + part] = orders_[prefix + "k" + part] = {attention.head_dim};
        orders_[prefix + "qkv" + part] = {attention.head_dim,
                                          attention.q_dim() + attention.kv_dim()};
      }
    }
    if (architecture_.constant_qk_norm) {
      read_.insert({prefix + "q_norm.weight", prefix + "k_norm.weight"});
    }
    // A layer that reads another's KV may still have been saved with weights for its own.
    if (attention.kv_from) {
      for (const char* name : {"k", "v", "k_norm"}) {
        for (const char* part : {".weight", ".scale", ".input_scale"}) {
          read_.insert(prefix + name + part);
        }
      }
      spare_rows_[prefix + "qkv.weight"] = 2 * attention.kv_dim();
    }
  }

  // X.weight in FP4 or FP8 may come with X.scale, for the whole, each expert or each row, and with
  // X.input_scale, which only rounding its inputs to that type would need.
  std::vector<float> take_scales(const std::string& weight, const std::vector<int>& shape) {
    const std::string module = weight.substr(0, weight.rfind('.'));
    read_.insert(module + ".input_scale");
    const auto found = parts_.tensors().find(module + ".scale");
    // Gemma 4 has weights of its own under these names.
    const bool taken = architecture_.dense_beside_experts &&
                       (module.ends_with(".ffn_down_exps") || module.ends_with(".ffn_gate_inp"));
    if (found == parts_.tensors().end() || taken) return {};
    const int count = found->second.shape == std::vector{shape.front()} ? shape.front() : 1;
    std::vector<float> scales(count);
    get(module + ".scale", {count}).read_row(0, scales.data());
    return scales;
  }

  // Devices read plain numbers as one row-major array. A bias is reordered number by number.
  const std::byte* copy_in_order(const Tensor& tensor, RowOrder order) {
    const int rows = tensor.shape[0];
    const std::size_t row_bytes = tensor.bytes.size() / rows;
    std::byte* copy = copies_.emplace_back(tensor.bytes.size()).data();
    constexpr std::size_t kTaskBytes = 2 << 20;  // a huge page
    const int step = static_cast<int>(ceil_div(kTaskBytes, row_bytes));
    const int tasks = ceil_div(rows, step);
    ThreadPool(std::min(threads_, tasks)).run(tasks, [&](int task, int /*thread*/) {
      for (int row = task * step; row < std::min((task + 1) * step, rows); ++row) {
        std::memcpy(copy + row * row_bytes, &tensor.bytes[order.stored_row(row) * row_bytes],
                    row_bytes);
      }
    });
    tensor.file->release(tensor.bytes);
    return copy;
  }

  Parts parts_;
  const Architecture& architecture_;
  int threads_;
  std::map<std::string, RowOrder> orders_;  // of the tensors whose rows are out of order
  std::map<std::string, int> spare_rows_;   // at the end of a tensor, and of no use
  std::set<std::string, std::less<>> read_ = {"rope_freqs.weight"};  // here or with the config
  std::vector<std::unique_ptr<Blocks>> blocks_;
  std::vector<Buffer> copies_;
};

}  // namespace

std::unique_ptr<TensorSource> open_tensors(const std::filesystem::path& path, const ModelSpec& spec,
                                           int threads, const MapFile& map) {
  return std::make_unique<Source>(path, spec, threads, map);
}

}  // namespace pd::gguf
