#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "base/types.h"

namespace pd::server {

// A value in a request's body, and the path that names it in errors, such as "messages[2].role".
// Null counts as absent. What is not of the type asked for, or is out of range, throws ApiError.
// It points into the body, which must outlive it.
class Field {
 public:
  explicit Field(const OrderedJson& body) : value_(&body) {}

  explicit operator bool() const;  // whether it is there
  // Absent if this is.
  Field operator[](std::string_view key) const;

  const OrderedJson& json() const;
  const OrderedJson& object() const;
  std::vector<Field> elements(std::size_t most) const;  // none if absent
  std::string text(std::size_t most_bytes = SIZE_MAX) const;
  std::int64_t integer(std::int64_t low, std::int64_t high) const;
  float number(float low, float high) const;
  std::vector<Token> tokens() const;

  bool flag_or(bool fallback) const;
  float number_or(float fallback, float low, float high) const {
    return *this ? number(low, high) : fallback;
  }
  int integer_or(int fallback, int low, int high) const {
    return *this ? static_cast<int>(integer(low, high)) : fallback;
  }

  // `complaint` goes on from the path: "must be a string".
  [[noreturn]] void refuse(std::string_view complaint) const;

 private:
  Field(const OrderedJson* value, std::string path) : value_(value), path_(std::move(path)) {}

  const OrderedJson* value_;  // may be null
  std::string path_;
};

}  // namespace pd::server
