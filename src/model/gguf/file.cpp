#include "model/gguf/file.h"

#include <fmt/ranges.h>

#include <bit>
#include <limits>

#include "base/files.h"
#include "base/part_name.h"

namespace pd::gguf {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kMaxTensors = 1 << 16;
constexpr std::uint32_t kMaxRank = 4;
constexpr int kMaxParts = 99999;

void check_version(Cursor& cursor) {
  const auto version = cursor.read<std::uint32_t>();
  if (version == 2 || version == 3) return;  // They differ only in allowing big-endian files.
  const bool big_endian = version == 3 << 24;
  fail("{}: {} is not supported; use a little-endian file of version 2 or 3", cursor.file(),
       big_endian ? "big-endian GGUF" : fmt::format("GGUF version {}", version));
}

std::vector<int> read_shape(Cursor& cursor, std::string_view name) {
  const auto rank = cursor.read<std::uint32_t>();
  if (rank > kMaxRank) {
    damaged(cursor.file(), fmt::format("gives {} dimensions to {}", rank, excerpt(name)));
  }
  std::vector<int> shape(rank);
  for (std::size_t axis = rank; axis-- > 0;) {
    const auto size = cursor.read<std::uint64_t>();
    if (size > std::numeric_limits<int>::max()) {
      damaged(cursor.file(), fmt::format("gives a dimension of {} to {}", size, excerpt(name)));
    }
    shape[axis] = static_cast<int>(size);
  }
  return shape;
}

// A tensor's entry in the header.
struct Record {
  std::string_view name;
  Tensor tensor;
  std::uint64_t offset = 0;
};

Record read_record(Cursor& cursor) {
  Record record = {cursor.string()};
  record.tensor.shape = read_shape(cursor, record.name);
  record.tensor.type_id = cursor.read<std::uint32_t>();
  record.tensor.type = find_type(record.tensor.type_id);
  record.offset = cursor.read<std::uint64_t>();
  return record;
}

// What comes before the tensors' records.
struct Opening {
  Cursor cursor;
  std::uint64_t tensors = 0;
  Metadata metadata;
};

Opening read_opening(std::string_view bytes, std::string_view name) {
  constexpr std::string_view kMagic = "GGUF";
  if (kMagic.starts_with(bytes)) {
    damaged<TruncatedError>(name, bytes.empty() ? "is empty" : "is truncated");
  }
  if (!bytes.starts_with(kMagic)) damaged(name, "is not a GGUF file");
  Cursor cursor(bytes.substr(kMagic.size()), name);
  check_version(cursor);
  const auto tensors = cursor.read<std::uint64_t>();
  const auto keys = cursor.read<std::uint64_t>();
  if (tensors > kMaxTensors) {
    damaged(name, fmt::format("claims {} tensors, and the limit is {}", tensors, kMaxTensors));
  }
  Metadata metadata(cursor, keys);
  return {cursor, tensors, std::move(metadata)};
}

// The bytes of a tensor of a known type; anything over `limit` stands for too many.
std::size_t size_of(const Tensor& tensor, std::size_t limit) {
  std::size_t bytes = tensor.type->row_bytes(tensor.shape.empty() ? 1 : tensor.shape.back());
  for (std::size_t axis = 0; axis + 1 < tensor.shape.size(); ++axis) {
    const std::size_t size = tensor.shape[axis];
    bytes = size > 0 && bytes > limit / size ? limit + 1 : bytes * size;
  }
  return bytes;
}

int count_parts(const File& file) {
  return std::max(1, file.metadata().integer("split.count", 0, kMaxParts, 1));
}

// Part `number`, from 1, of the split model that `known` belongs to.
std::unique_ptr<const File> open_part(const File& known, int number, const MapFile& map) {
  const int count = count_parts(known);
  const std::optional<PartName> name = PartName::parse(known.name());
  if (!name || name->count != count) {
    fail("{} is one of {} parts; keep them in one folder, with names such as {}", known.name(),
         count, PartName{"model", 1, count}.sibling(1));
  }
  const std::string path = name->sibling(number);
  if (std::error_code ignored; !known.is_stand_in() && !fs::exists(path, ignored)) {
    fail("{} is missing; download all {} parts of the model into one folder", path, count);
  }
  auto part = std::make_unique<const File>(path, map);
  if (count_parts(*part) != count ||
      part->metadata().integer("split.no", 0, kMaxParts) != number - 1) {
    damaged(path, fmt::format("is not part {} of {}, as its name says", number, count));
  }
  return part;
}

}  // namespace

File::File(const fs::path& path, const MapFile& map) : name_(path.string()), mapped_(map(path)) {
  refuse_lfs_pointer(mapped_->text(), path);
  Opening opening = read_checked(*this, [&] { return read_opening(mapped_->text(), name_); });
  metadata_ = std::move(opening.metadata);
  read_tensors(opening.cursor, opening.tensors);
}

bool File::holds_header(std::string_view head) {
  try {
    Opening opening = read_opening(head, "");
    for (std::uint64_t index = 0; index < opening.tensors; ++index) read_record(opening.cursor);
    return true;
  } catch (const TruncatedError&) {
    return head.size() > Cursor::kMaxHeaderBytes;
  } catch (const Error&) {
    return true;
  }
}

void File::read_tensors(Cursor& cursor, std::uint64_t count) {
  constexpr std::string_view kAlignment = "general.alignment";
  const std::size_t alignment = metadata_.integer(kAlignment, 1, 1 << 30, 32);
  if (!std::has_single_bit(alignment)) metadata_.reject(kAlignment, "a power of two");

  std::vector<std::pair<Tensors::iterator, std::uint64_t>> offsets;
  for (std::uint64_t index = 0; index < count; ++index) {
    auto [name, tensor, offset] = read_record(cursor);
    tensor.file = mapped_.get();
    const auto [entry, is_new] = tensors_.emplace(name, std::move(tensor));
    if (!is_new) damaged(name_, fmt::format("has the tensor {} twice", excerpt(name)));
    offsets.emplace_back(entry, offset);
  }

  const std::span<const std::byte> all = mapped_->bytes();
  header_ = {all.data(), reinterpret_cast<const std::byte*>(cursor.position())};
  const auto data = all.subspan(std::min(round_up(header_.size(), alignment), all.size()));
  std::size_t total = 0;
  for (const auto& [entry, offset] : offsets) {
    auto& [name, tensor] = *entry;
    if (!tensor.type) continue;
    const int cols = tensor.shape.empty() ? 1 : tensor.shape.back();
    if (offset % alignment != 0 || cols % tensor.type->block() != 0) {
      damaged(name_, fmt::format("has {} out of line or in partial blocks", excerpt(name)));
    }
    const std::size_t size = size_of(tensor, data.size());
    if (offset > data.size() || size > data.size() - offset) {
      damaged<TruncatedError>(name_, fmt::format("is truncated: {} ends beyond its {} bytes",
                                                 excerpt(name), all.size()));
    }
    total += size;
    if (total > data.size()) damaged(name_, "has tensors that overlap");
    tensor.bytes = data.subspan(offset, size);
  }
}

std::unique_ptr<const File> File::open_first(const fs::path& path, const MapFile& map) {
  auto file = std::make_unique<const File>(path, map);
  if (count_parts(*file) == 1 || file->metadata().is_zero("split.no")) return file;
  return open_part(*file, 1, map);
}

Parts::Parts(const fs::path& any_part, const MapFile& map) {
  files_.push_back(File::open_first(any_part, map));
  const int count = count_parts(first());
  for (int number = 2; number <= count; ++number) {
    files_.push_back(open_part(first(), number, map));
  }
  for (const auto& file : files_) {
    for (const auto& [name, tensor] : file->tensors()) {
      if (tensors_.emplace(name, tensor).second) continue;
      damaged(file->name(), fmt::format("repeats {} from an earlier part", excerpt(name)));
    }
  }
  if (count == 1) return;
  const int held = static_cast<int>(tensors_.size());
  const int promised = first().metadata().integer("split.tensors.count", 0, 1 << 30, held);
  if (held != promised) {
    fail("the parts of {} hold {} tensors and not {}; download them all again", first().name(),
         held, promised);
  }
}

const Tensor& Parts::require(std::string_view name, const std::vector<int>& shape) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    fail("{} lacks the tensor {}; get a complete copy or another conversion", first().name(), name);
  }
  const Tensor& tensor = found->second;
  if (tensor.shape != shape) {
    fail("{}: the tensor {} has shape {}, but the metadata implies {}; get another conversion",
         first().name(), name, tensor.shape, shape);
  }
  if (!tensor.type) {
    first().metadata().refuse(
        fmt::format("the type {}, of {},", unsupported_type_name(tensor.type_id), name),
        fmt::format("use a file such as Q4_K_M, whose types are among {}", supported_type_names()));
  }
  if (shape.size() == 1 && tensor.type->decode) {
    first().metadata().refuse(fmt::format("quantising the vector {}", name),
                              "get another conversion");
  }
  return tensor;
}

void Parts::check_files() const {
  for (const auto& file : files_) file->check_files();
}

std::string Parts::stamp() const {
  std::string all;
  for (const auto& file : files_) all += file->stamp();
  return all;
}

}  // namespace pd::gguf
