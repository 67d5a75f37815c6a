#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// As much of the protobuf wire format as a Core ML model needs.
namespace pd::coreml {

// A message being written. Each call appends one field.
class ProtoWriter {
 public:
  ProtoWriter& number(int field, std::uint64_t value);
  ProtoWriter& bytes(int field, std::string_view value);
  ProtoWriter& message(int field, const ProtoWriter& value) { return bytes(field, value.data_); }
  ProtoWriter& packed(int field, std::span<const int> values);
  // One entry of a map from strings to messages.
  ProtoWriter& entry(int field, std::string_view key, const ProtoWriter& value);

  const std::string& data() const { return data_; }

 private:
  void varint(std::uint64_t value);

  std::string data_;
};

// The fields of one message, as views of bytes that must outlive it. All functions throw Error for
// malformed data. A field that is absent reads as 0 or as empty, as in proto3.
class ProtoReader {
 public:
  explicit ProtoReader(std::string_view data);

  bool has(int field) const { return find(field) != nullptr; }
  std::uint64_t number(int field) const;
  std::string_view bytes(int field) const;
  ProtoReader message(int field) const { return ProtoReader(bytes(field)); }
  std::vector<int> packed(int field) const;
  std::vector<std::string_view> repeated(int field) const;
  std::vector<ProtoReader> messages(int field) const;

 private:
  struct Field {
    std::uint64_t id = 0;
    std::uint64_t number = 0;
    std::string_view bytes;
  };

  const Field* find(int field) const;

  std::vector<Field> fields_;
};

}  // namespace pd::coreml
