#include "model/safetensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/files.h"
#include "base/json.h"
#include "base/mapped_file.h"
#include "model/mlx_quantised.h"

namespace pd {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

template <class E = Error>
[[noreturn]] void damaged(const fs::path& path, std::string_view how) {
  fail<E>("{} {}; download it again", path.string(), how);
}

// The JSON that a file opens with, after its length.
std::string_view header_of(std::string_view text, const fs::path& path) {
  refuse_lfs_pointer(text, path);
  std::uint64_t size = 0;
  if (text.size() <= sizeof(size)) damaged<TruncatedError>(path, "is empty or truncated");
  std::memcpy(&size, text.data(), sizeof(size));
  if (text[8] != '{' || size > kMaxHeaderBytes) damaged(path, "is not a safetensors file");
  if (size > text.size() - 8) damaged<TruncatedError>(path, "is truncated inside its header");
  return text.substr(8, size);
}

// The numbers of a header entry's list, such as its shape.
std::vector<std::uint64_t> sizes_in(const Json& entry, const char* key, const fs::path& path) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() ||
      !std::ranges::all_of(*list, &Json::is_number_unsigned)) {
    damaged(path, fmt::format("has a tensor without a valid \"{}\"", key));
  }
  return list->get<std::vector<std::uint64_t>>();
}

class Safetensors : public TensorSource {
 public:
  explicit Safetensors(fs::path folder) : folder_(std::move(folder)) {}

  void add_file(const fs::path& path, const MapFile& map) {
    const MappedFile& file = *files_.emplace_back(map(path));
    const std::string text(header_of(file.text(), path));  // a copy, which cannot change
    file.check();
    const Json header = parse_json(text, "the header of " + path.string());
    const std::span<const std::byte> data = file.bytes().subspan(8 + text.size());
    for (const auto& [name, entry] : header.items()) {
      if (name == "__metadata__") continue;
      const std::vector<std::uint64_t> offsets = sizes_in(entry, "data_offsets", path);
      const auto dtype = entry.find("dtype");
      if (offsets.size() != 2 || offsets[0] > offsets[1] || dtype == entry.end() ||
          !dtype->is_string()) {
        damaged(path, fmt::format("has a malformed entry for {:?}", name));
      }
      if (offsets[1] > data.size()) {
        damaged<TruncatedError>(
            path, fmt::format("is truncated: it has {} bytes of data, and {:?} ends at {}",
                              data.size(), name, offsets[1]));
      }
      entries_[name] = {dtype->get<std::string>(), sizes_in(entry, "shape", path),
                        data.subspan(offsets[0], offsets[1] - offsets[0]), &file};
    }
  }

  bool has(const std::string& name) const override { return entries_.contains(name); }

  Matrix get(const std::string& name, const std::vector<int>& shape) override {
    const Entry& entry = find(name);
    if (shape.size() >= 2 && entry.dtype == "U32") return quantised(name, shape);
    return plain(name, shape);
  }

  void check_files() const override {
    for (const auto& file : files_) file->check();
  }

 private:
  struct Entry {
    std::string dtype;
    std::vector<std::uint64_t> shape;
    std::span<const std::byte> bytes;
    const MappedFile* file = nullptr;
  };

  const Entry& find(const std::string& name) const {
    const auto found = entries_.find(name);
    if (found == entries_.end()) {
      fail("{} lacks the tensor {}, which its config.json calls for; get a complete copy",
           folder_.string(), name);
    }
    return found->second;
  }

  const Entry& shaped(const std::string& name, const std::vector<int>& shape) const {
    const Entry& entry = find(name);
    if (!std::ranges::equal(entry.shape, shape)) {
      fail("{}: the tensor {} has shape {}, but config.json implies {}; use the matching config",
           folder_.string(), name, entry.shape, shape);
    }
    return entry;
  }

  void check_size(const std::string& name, std::size_t needed) const {
    if (const std::size_t size = find(name).bytes.size(); size != needed) {
      damaged(folder_,
              fmt::format("has {} bytes for {}, whose shape needs {}", size, name, needed));
    }
  }

  Matrix plain(const std::string& name, const std::vector<int>& shape) const {
    const Entry& entry = shaped(name, shape);
    const Matrix matrix = {type_of(name, entry.dtype), rows_in(shape), shape.back(),
                           entry.bytes.data(), entry.file};
    check_size(name, matrix.bytes());
    return matrix;
  }

  // MLX keeps X.weight as [rows, cols * bits / 32], and X.scales and X.biases as [rows, blocks].
  Matrix quantised(const std::string& name, const std::vector<int>& whole) {
    const int rows = rows_in(whole);
    const int cols = whole.back();
    const auto with_width = [&](int last) {
      std::vector<int> shape = whole;
      shape.back() = last;
      return shape;
    };
    const std::string module = name.substr(0, name.rfind('.'));
    const std::string scales = module + ".scales";
    const auto width = [&](const std::string& part) {
      const std::vector<std::uint64_t>& shape = find(part).shape;
      return shape.empty() ? 1 : static_cast<int>(std::clamp<std::uint64_t>(shape.back(), 1, cols));
    };
    const int words = width(name);
    const int blocks = width(scales);
    const int bits = static_cast<int>(std::int64_t{32} * words / cols);
    const Scheme scheme = affine_scheme(bits, cols / blocks, type_of(scales, find(scales).dtype));
    if (!scheme.supported() || scheme.block * blocks != cols || cols / 32 * bits != words) {
      fail(
          "{}: {} has shape {} and scales of shape {}, which for {} columns is not 2 to 6 or 8 "
          "bits in groups of 32, 64 or 128; use the matching config, or convert the model again",
          folder_.string(), name, find(name).shape, find(scales).shape, cols);
    }
    const Entry& codes = shaped(name, with_width(words));
    check_size(name, sizeof(std::uint32_t) * rows * words);
    const Matrix biases = plain(module + ".biases", with_width(blocks));
    if (biases.type != scheme.scale_type) {
      damaged(folder_, fmt::format("has scales and biases of two types for {}", name));
    }
    decoders_.push_back(make_mlx_quantised(scheme, codes.bytes, *codes.file,
                                           plain(scales, with_width(blocks)), biases));
    return Matrix::of(*decoders_.back(), rows, cols);
  }

  DType type_of(const std::string& name, const std::string& dtype) const {
    if (dtype == "F32") return DType::kF32;
    if (dtype == "F16") return DType::kF16;
    if (dtype == "BF16") return DType::kBF16;
    fail("{}: the tensor {} has type {:?}; use the model's f32, f16 or bf16 release",
         folder_.string(), name, dtype);
  }

  fs::path folder_;
  std::vector<std::unique_ptr<MappedFile>> files_;
  std::map<std::string, Entry> entries_;
  std::vector<std::unique_ptr<Quantised>> decoders_;
};

std::set<std::string> shards_listed_in(const fs::path& index_path) {
  const Json index = read_json_object(index_path);
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object()) damaged(index_path, "has no weight_map");
  std::set<std::string> shards;
  for (const Json& shard : *map) {
    const std::string name = shard.is_string() ? shard.get<std::string>() : "";
    if (name.empty() || name.find_first_of("/\n") != std::string::npos) {
      damaged(index_path, "lists a shard that is not a file in its folder");
    }
    shards.insert(name);
  }
  return shards;
}

}  // namespace

std::unique_ptr<TensorSource> open_safetensors(const fs::path& folder) {
  if (const std::string single = "model.safetensors"; fs::exists(folder / single)) {
    return open_safetensors(folder, {single});
  }
  if (const fs::path index = folder / "model.safetensors.index.json"; fs::exists(index)) {
    return open_safetensors(folder, shards_listed_in(index));
  }
  fail(
      "{} has no model.safetensors or index of shards; get the model's safetensors release, "
      "or pass --random-weights to measure speed alone",
      folder.string());
}

std::unique_ptr<TensorSource> open_safetensors(const fs::path& folder,
                                               const std::set<std::string>& names,
                                               const MapFile& map) {
  auto source = std::make_unique<Safetensors>(folder);
  for (const std::string& name : names) source->add_file(folder / name, map);
  return source;
}

bool holds_safetensors_header(std::string_view head) {
  try {
    header_of(head, {});
    return true;
  } catch (const TruncatedError&) {
    return false;
  } catch (const Error&) {
    return true;
  }
}

}  // namespace pd
