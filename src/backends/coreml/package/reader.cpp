#include "backends/coreml/package/reader.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "backends/coreml/package/format.h"
#include "base/error.h"
#include "base/files.h"
#include "base/json.h"

namespace pd::coreml {
namespace {

void check_manifest(const std::filesystem::path& path) {
  const Json manifest = read_json_object(path);
  try {
    const auto root = manifest.at("rootModelIdentifier").get<std::string>();
    const auto model = manifest.at("itemInfoEntries").at(root).at("path").get<std::string>();
    if ("Data/" + model == kModelFile) return;
  } catch (const Json::exception&) {
    fail("{} names no root model", kManifestFile);
  }
  fail("{} names a root model other than {}", kManifestFile, kModelFile);
}

template <class T>
T read_at(std::span<const std::byte> file, std::uint64_t offset) {
  if (offset % kBlobAlignment != 0 || offset > file.size() || file.size() - offset < sizeof(T)) {
    fail("the weight file has no record at offset {}", offset);
  }
  T value;
  std::memcpy(&value, file.data() + offset, sizeof(T));
  return value;
}

}  // namespace

Package::Package(const std::filesystem::path& folder) {
  try {
    check_manifest(folder / kManifestFile);
    functions_ = decode_model(read_file(folder / kModelFile));
    weights_ = std::make_unique<MappedFile>(folder / kWeightFile);
    if (read_at<WeightHeader>(weights_->bytes(), 0).version != WeightHeader::kVersion) {
      fail("the weight file is not of version {}", WeightHeader::kVersion);
    }
    for (const Program& program : functions_) {
      for (const Op& op : program.ops) {
        for (const auto& attribute : op.attributes) data(attribute.second);
        for (const auto& parameter : op.values) data(parameter.second);
      }
    }
  } catch (const Error& error) {
    fail("cannot read the package {}: {}; export it again", folder.string(), error.what());
  }
}

const Program& Package::function(std::string_view name) const {
  const auto found = std::ranges::find(functions_, name, &Program::name);
  if (found == functions_.end()) fail("the package has no function {}; export it again", name);
  return *found;
}

std::span<const std::byte> Package::data(const Value& value) const {
  if (!value.blob) return std::as_bytes(std::span(value.bytes));
  const std::span<const std::byte> file = weights_->bytes();
  const auto record = read_at<BlobRecord>(file, *value.blob);
  if (record.sentinel != BlobRecord::kSentinel || record.type != blob_type(value.type.element) ||
      record.bytes != bytes_of(value.type)) {
    fail("the blob at offset {} is not of its constant's type and size", *value.blob);
  }
  if (record.data % kBlobAlignment != 0 || record.data > file.size() ||
      file.size() - record.data < record.bytes) {
    fail("the blob at offset {} lies outside the weight file", *value.blob);
  }
  return file.subspan(record.data, record.bytes);
}

}  // namespace pd::coreml
