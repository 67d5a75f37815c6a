#include "model/gguf/metadata.h"

#include <array>
#include <cmath>
#include <limits>

namespace pd::gguf {
namespace {

constexpr std::uint64_t kMaxKeys = 1 << 16;
constexpr std::uint64_t kMaxItems = 1 << 22;  // in a list
constexpr int kMaxDepth = 8;                  // of lists in lists

constexpr std::uint32_t kString = 8;
constexpr std::uint32_t kList = 9;

// Empty for a string or a list.
struct ValueType {
  std::size_t size = 0;
  double (*read)(Cursor&) = nullptr;
};

template <class T>
constexpr ValueType kNumber = {sizeof(T),
                               [](Cursor& from) { return static_cast<double>(from.read<T>()); }};

// By their ids in the file.
constexpr std::array kValueTypes = {kNumber<std::uint8_t>,
                                    kNumber<std::int8_t>,
                                    kNumber<std::uint16_t>,
                                    kNumber<std::int16_t>,
                                    kNumber<std::uint32_t>,
                                    kNumber<std::int32_t>,
                                    kNumber<float>,
                                    kNumber<std::uint8_t>,  // a flag
                                    ValueType{},
                                    ValueType{},
                                    kNumber<std::uint64_t>,
                                    kNumber<std::int64_t>,
                                    kNumber<double>};

}  // namespace

Metadata::Metadata(Cursor& cursor, std::uint64_t count) : file_(cursor.file()) {
  if (count > kMaxKeys) {
    damaged(file_, fmt::format("claims {} keys, and the limit is {}", count, kMaxKeys));
  }
  for (std::uint64_t index = 0; index < count; ++index) {
    const std::string_view key = cursor.string();
    if (!values_.emplace(key, read_value(cursor, cursor.read<std::uint32_t>(), 0)).second) {
      damaged(file_, fmt::format("has the key {} twice", excerpt(key)));
    }
  }
}

Metadata::Value Metadata::read_value(Cursor& cursor, std::uint32_t type, int depth) {
  Value value = {type};
  if (type == kList) {
    value.type = cursor.read<std::uint32_t>();
    value.count = cursor.read<std::uint64_t>();
  }
  const std::uint64_t count = value.count.value_or(1);
  if (value.type >= kValueTypes.size()) {
    damaged(cursor.file(), fmt::format("has a value of the unknown type {}", value.type));
  }
  if (count > kMaxItems || depth >= kMaxDepth) {
    damaged(cursor.file(),
            fmt::format("has a list of over {} items or {} levels", kMaxItems, kMaxDepth));
  }
  const char* begin = cursor.position();
  if (value.type == kString) {
    for (std::uint64_t item = 0; item < count; ++item) cursor.string();
  } else if (value.type == kList) {
    for (std::uint64_t item = 0; item < count; ++item) read_value(cursor, kList, depth + 1);
  } else {
    cursor.take(count * kValueTypes[value.type].size);
  }
  value.bytes = {begin, cursor.position()};
  return value;
}

const Metadata::Value* Metadata::find(std::string_view key) const {
  const auto found = values_.find(key);
  return found == values_.end() ? nullptr : &found->second;
}

std::optional<double> Metadata::lone_number(std::string_view key) const {
  const Value* value = find(key);
  if (!value || value->count || !kValueTypes[value->type].read) return std::nullopt;
  Cursor cursor(value->bytes, file_);
  return kValueTypes[value->type].read(cursor);
}

bool Metadata::is_list(std::string_view key) const {
  const Value* value = find(key);
  return value && value->count;
}

bool Metadata::is_zero(std::string_view key) const { return lone_number(key) == 0; }

std::vector<std::string_view> Metadata::keys() const {
  std::vector<std::string_view> keys;
  keys.reserve(values_.size());
  for (const auto& [key, value] : values_) keys.push_back(key);
  return keys;
}

double Metadata::number(std::string_view key, double low, double high,
                        std::optional<double> fallback) const {
  if (!has(key) && fallback) return *fallback;
  const std::optional<double> value = lone_number(key);
  if (!value || std::isnan(*value) || *value < low || *value > high) {
    reject(key, fmt::format("a number from {} to {}", low, high));
  }
  return *value;
}

int Metadata::integer(std::string_view key, int low, int high, std::optional<int> fallback) const {
  const double value = number(key, low, high, fallback);
  if (value != std::floor(value)) reject(key, "a whole number");
  return static_cast<int>(value);
}

std::optional<bool> Metadata::flag(std::string_view key) const {
  if (!has(key)) return std::nullopt;
  const std::optional<double> value = lone_number(key);
  if (!value) reject(key, "true or false");
  return *value != 0;
}

std::optional<std::string_view> Metadata::text(std::string_view key) const {
  const Value* value = find(key);
  if (!value) return std::nullopt;
  if (value->count || value->type != kString) reject(key, "a string");
  return Cursor(value->bytes, file_).string();
}

std::optional<Token> Metadata::token(std::string_view role, std::optional<Token> fallback) const {
  constexpr double kNone = std::numeric_limits<std::uint32_t>::max();
  const std::string key = fmt::format("tokenizer.ggml.{}_token_id", role);
  if (!has(key)) return fallback;
  if (lone_number(key) == kNone || lone_number(key) == -1) return std::nullopt;
  return integer(key, 0, kMaxItems);
}

std::vector<float> Metadata::numbers(std::string_view key) const {
  const Value* value = find(key);
  if (!value) return {};
  const auto read = kValueTypes[value->type].read;
  if (!value->count || !read) reject(key, "a list of numbers");
  Cursor cursor(value->bytes, file_);
  std::vector<float> numbers(*value->count);
  for (float& number : numbers) number = static_cast<float>(read(cursor));
  return numbers;
}

std::vector<std::string_view> Metadata::texts(std::string_view key) const {
  const Value* value = find(key);
  if (!value) return {};
  if (!value->count || value->type != kString) reject(key, "a list of strings");
  Cursor cursor(value->bytes, file_);
  std::vector<std::string_view> texts(*value->count);
  for (std::string_view& text : texts) text = cursor.string();
  return texts;
}

void Metadata::reject(std::string_view key, std::string_view wanted) const {
  fail("{}: {} {} be {}; get a fresh copy or another conversion", file_, excerpt(key),
       has(key) ? "must" : "is missing and must", wanted);
}

void Metadata::refuse(std::string_view feature, std::string_view remedy) const {
  fail("{}: {} is not supported; {}", file_, feature, remedy);
}

}  // namespace pd::gguf
