#include "model/safetensors.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/files.h"
#include "base/json.h"
#include "base/mapped_file.h"
#include "model/encodings/decoders.h"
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

// The start of a name, up to the dot after its layer's number; or "".
std::string layer_of(const std::string& name) {
  constexpr std::string_view kLayers = "layers.";
  const std::size_t at = name.find(kLayers);
  return at == std::string::npos ? "" : name.substr(0, name.find('.', at + kLayers.size()) + 1);
}

// Weights, and not their scales or a buffer. A layer that reads another's KV may have been saved
// with weights for its own, so those are not counted.
bool must_be_read(std::string_view name) {
  const std::string_view module = name.substr(0, name.rfind('.'));
  return (name.ends_with(".weight") || name.ends_with(".qweight") ||
          name.ends_with(".weight_packed")) &&
         !module.ends_with(".k_proj") && !module.ends_with(".v_proj") &&
         !module.ends_with(".k_norm");
}

class Safetensors : public TensorSource {
 public:
  Safetensors(const fs::path& folder, encodings::Settings settings)
      : folder_(folder), tensors_(folder), settings_(settings) {}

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
      tensors_.add({name, dtype->get<std::string>(), sizes_in(entry, "shape", path),
                    data.subspan(offsets[0], offsets[1] - offsets[0]), &file});
      if (must_be_read(name) && !layer_of(name).empty()) unread_.insert(name);
    }
  }

  bool has(const std::string& name) const override {
    return encodings::find_codes(tensors_, name) != nullptr;
  }

  std::vector<int> stored_shape(const std::string& name) const override {
    const encodings::Tensor* tensor = tensors_.find(name);
    return tensor ? std::vector<int>(tensor->shape.begin(), tensor->shape.end())
                  : std::vector<int>();
  }

  Matrix get(const std::string& name, const std::vector<int>& sizes) override {
    const encodings::Shape shape(sizes);
    if (const auto* codes = encodings::find_codes(tensors_, name)) unread_.erase(codes->name);
    layers_read_.insert(layer_of(name));
    if (auto decoder = sizes.size() > 1 ? find_decoder(name, shape) : nullptr) {
      return Matrix::of(*decoders_.emplace_back(std::move(decoder)), shape.rows(), shape.cols());
    }
    return tensors_.plain(name, shape);
  }

  // Whole layers may be of no use to us, as a vision tower's are. Part of one may not.
  void refuse_unread() const override {
    for (const std::string& name : unread_) {
      if (!layers_read_.contains(layer_of(name))) continue;
      fail(
          "{} has the tensor {:?}, for which its config.json has no place; use the matching config",
          folder_.string(), name.substr(0, 200));
    }
  }

  void check_files() const override {
    for (const auto& file : files_) file->check();
  }

  std::string stamp() const override {
    std::string all;
    for (const auto& file : files_) all += file->stamp();
    return all;
  }

 private:
  std::unique_ptr<Quantised> find_decoder(const std::string& name,
                                          const encodings::Shape& shape) const {
    if (const auto* smoothing = tensors_.find(encodings::module_of(name) + ".pre_quant_scale")) {
      tensors_.refuse(
          *smoothing,
          "scales a layer's input, which is not supported; use another release of the model");
    }
    if (auto floats = encodings::find_floats(tensors_, name, shape)) return floats;
    if (auto whole = encodings::find_integers(tensors_, name, shape, settings_)) return whole;
    return find_mlx_quantised(tensors_, name, shape);
  }

  fs::path folder_;
  std::set<std::string> unread_;
  std::set<std::string> layers_read_;
  std::vector<std::unique_ptr<MappedFile>> files_;
  encodings::Tensors tensors_;
  encodings::Settings settings_;
  std::vector<std::unique_ptr<Quantised>> decoders_;
};

std::unique_ptr<TensorSource> open_files(const fs::path& folder, const std::set<std::string>& names,
                                         const MapFile& map, encodings::Settings settings) {
  auto source = std::make_unique<Safetensors>(folder, settings);
  for (const std::string& name : names) source->add_file(folder / name, map);
  return source;
}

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
  encodings::Settings settings;
  if (const fs::path config = folder / "config.json"; fs::exists(config)) {
    settings = encodings::read_settings(read_json_object(config), config.string());
  }
  if (const std::string single = "model.safetensors"; fs::exists(folder / single)) {
    return open_files(folder, {single}, map_file, settings);
  }
  if (const fs::path index = folder / "model.safetensors.index.json"; fs::exists(index)) {
    return open_files(folder, shards_listed_in(index), map_file, settings);
  }
  fail(
      "{} has no model.safetensors or index of shards; get the model's safetensors release, "
      "or pass --random-weights to measure speed alone",
      folder.string());
}

std::unique_ptr<TensorSource> open_safetensors(const fs::path& folder,
                                               const std::set<std::string>& names,
                                               const MapFile& map) {
  return open_files(folder, names, map, {});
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
