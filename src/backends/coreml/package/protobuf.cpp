#include "backends/coreml/package/protobuf.h"

#include <utility>

#include "base/error.h"

namespace pd::coreml {
namespace {

enum Wire { kVarint = 0, kFixed64 = 1, kSized = 2, kFixed32 = 5 };

std::uint64_t take_varint(std::string_view& data) {
  std::uint64_t value = 0;
  for (int shift = 0; shift < 64 && !data.empty(); shift += 7) {
    const auto byte = static_cast<std::uint8_t>(data.front());
    data.remove_prefix(1);
    value |= std::uint64_t{byte & 0x7FU} << shift;
    if (byte < 0x80) return value;
  }
  fail("a number in the model is cut short or too long");
}

std::string_view take_bytes(std::string_view& data, std::uint64_t size) {
  if (size > data.size()) fail("a field runs past the end of its message");
  const std::string_view taken = data.substr(0, size);
  data.remove_prefix(size);
  return taken;
}

}  // namespace

void ProtoWriter::varint(std::uint64_t value) {
  for (; value >= 0x80; value >>= 7) data_ += static_cast<char>(value | 0x80);
  data_ += static_cast<char>(value);
}

ProtoWriter& ProtoWriter::number(int field, std::uint64_t value) {
  varint(field << 3 | kVarint);
  varint(value);
  return *this;
}

ProtoWriter& ProtoWriter::bytes(int field, std::string_view value) {
  varint(field << 3 | kSized);
  varint(value.size());
  data_ += value;
  return *this;
}

ProtoWriter& ProtoWriter::packed(int field, std::span<const int> values) {
  ProtoWriter run;
  for (const std::int64_t value : values) run.varint(value);
  return message(field, run);
}

ProtoWriter& ProtoWriter::entry(int field, std::string_view key, const ProtoWriter& value) {
  return message(field, ProtoWriter().bytes(1, key).message(2, value));
}

ProtoReader::ProtoReader(std::string_view data) {
  while (!data.empty()) {
    const std::uint64_t key = take_varint(data);
    Field field = {.id = key >> 3};
    const std::uint64_t wire = key & 7;
    if (wire == kVarint) {
      field.number = take_varint(data);
    } else if (wire == kSized) {
      const std::uint64_t size = take_varint(data);
      field.bytes = take_bytes(data, size);
    } else if (wire == kFixed64 || wire == kFixed32) {
      take_bytes(data, wire == kFixed64 ? 8 : 4);
    } else {
      fail("a field has the unknown wire type {}", wire);
    }
    fields_.push_back(field);
  }
}

const ProtoReader::Field* ProtoReader::find(int field) const {
  const Field* last = nullptr;
  for (const Field& each : fields_) {
    if (each.id == field) last = &each;
  }
  return last;
}

std::uint64_t ProtoReader::number(int field) const {
  const Field* found = find(field);
  return found ? found->number : 0;
}

std::string_view ProtoReader::bytes(int field) const {
  const Field* found = find(field);
  return found ? found->bytes : std::string_view();
}

std::vector<int> ProtoReader::packed(int field) const {
  std::vector<int> values;
  for (std::string_view run = bytes(field); !run.empty();) {
    const auto value = static_cast<std::int64_t>(take_varint(run));
    if (!std::in_range<int>(value)) fail("the number {} does not fit 32 bits", value);
    values.push_back(static_cast<int>(value));
  }
  return values;
}

std::vector<std::string_view> ProtoReader::repeated(int field) const {
  std::vector<std::string_view> values;
  for (const Field& each : fields_) {
    if (each.id == field) values.push_back(each.bytes);
  }
  return values;
}

std::vector<ProtoReader> ProtoReader::messages(int field) const {
  std::vector<ProtoReader> values;
  for (const std::string_view value : repeated(field)) values.emplace_back(value);
  return values;
}

}  // namespace pd::coreml
