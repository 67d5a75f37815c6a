#include "backends/coreml/package/writer.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>

#include "backends/coreml/package/format.h"
#include "base/buffer.h"
#include "base/error.h"
#include "base/files.h"

namespace pd::coreml {
namespace {

// The identifiers need only differ within a package. Fixed ones keep exports reproducible.
constexpr std::string_view kManifest = R"({
  "fileFormatVersion": "1.0.0",
  "itemInfoEntries": {
    "7D0E6A52-3C1B-4F7E-9A40-5B8C2D1E0001": {
      "author": "com.apple.CoreML",
      "description": "CoreML Model Specification",
      "name": "model.mlmodel",
      "path": "com.apple.CoreML/model.mlmodel"
    },
    "7D0E6A52-3C1B-4F7E-9A40-5B8C2D1E0002": {
      "author": "com.apple.CoreML",
      "description": "CoreML Model Weights",
      "name": "weights",
      "path": "com.apple.CoreML/weights"
    }
  },
  "rootModelIdentifier": "7D0E6A52-3C1B-4F7E-9A40-5B8C2D1E0001"
}
)";

struct Close {
  void operator()(std::FILE* file) const { std::fclose(file); }
};

void write_weights(const std::vector<Blob>& blobs, const std::filesystem::path& path,
                   const std::function<void(std::uint64_t)>& wrote) {
  const auto check = [&](bool ok) {
    if (!ok) fail("cannot write {}: {}", path.string(), std::strerror(errno));
  };
  const std::unique_ptr<std::FILE, Close> file(std::fopen(path.c_str(), "wb"));
  check(file != nullptr);
  std::uint64_t size = 0;
  const auto append = [&](const void* data, std::size_t bytes) {
    check(std::fwrite(data, 1, bytes, file.get()) == bytes);
    size += bytes;
  };

  const WeightHeader header = {.blobs = static_cast<std::uint32_t>(blobs.size())};
  append(&header, sizeof(header));
  wrote(size);
  Buffer data;
  for (const Blob& blob : blobs) {
    const std::uint64_t before = size;
    const BlobRecord record = {.type = blob_type(blob.type.element),
                               .bytes = bytes_of(blob.type),
                               .data = blob.offset + sizeof(BlobRecord),
                               .spare_bits = 8 * bytes_of(blob.type) - bits_of(blob.type)};
    blob.fill(data.fit<std::byte>(record.bytes));
    constexpr std::array<char, kBlobAlignment> kZeros{};
    append(kZeros.data(), blob.offset - size);
    append(&record, sizeof(record));
    append(data.data(), record.bytes);
    wrote(size - before);
  }
  check(std::fflush(file.get()) == 0);
}

}  // namespace

std::uint64_t Draft::weight_file_bytes() const {
  if (blobs.empty()) return sizeof(WeightHeader);
  return blobs.back().offset + sizeof(BlobRecord) + bytes_of(blobs.back().type);
}

std::uint64_t Draft::bytes() const {
  return kManifest.size() + encode_model(functions).size() + weight_file_bytes();
}

void write_package(const Draft& draft, const std::filesystem::path& folder,
                   const std::function<void(std::uint64_t)>& wrote) {
  std::error_code error;
  std::filesystem::create_directories((folder / kWeightFile).parent_path(), error);
  if (error) fail("cannot create {}: {}", folder.string(), error.message());
  write_weights(draft.blobs, folder / kWeightFile, wrote);
  const std::string model = encode_model(draft.functions);
  write_file(folder / kModelFile, model);
  write_file(folder / kManifestFile, kManifest);
  wrote(model.size() + kManifest.size());
}

}  // namespace pd::coreml
