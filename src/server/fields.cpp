#include "server/fields.h"

#include <climits>
#include <cmath>
#include <nlohmann/json.hpp>

#include "server/api_error.h"

namespace pd::server {

Field::operator bool() const { return value_ && !value_->is_null(); }

Field Field::operator[](std::string_view key) const {
  std::string path = path_.empty() ? std::string(key) : fmt::format("{}.{}", path_, key);
  if (!*this) return {nullptr, std::move(path)};
  const auto found = object().find(key);
  return {found == value_->end() ? nullptr : &*found, std::move(path)};
}

const OrderedJson& Field::json() const {
  if (!*this) refuse("is required");
  return *value_;
}

const OrderedJson& Field::object() const {
  if (!json().is_object()) refuse("must be an object");
  return *value_;
}

std::vector<Field> Field::elements(std::size_t most) const {
  std::vector<Field> fields;
  if (!*this) return fields;
  if (!value_->is_array()) refuse("must be an array");
  if (value_->size() > most) refuse(fmt::format("may hold {} items at most", most));
  fields.reserve(value_->size());
  for (const OrderedJson& element : *value_) {
    fields.push_back({&element, fmt::format("{}[{}]", path_, fields.size())});
  }
  return fields;
}

std::string Field::text(std::size_t most_bytes) const {
  if (!json().is_string()) refuse("must be a string");
  const auto& text = value_->get_ref<const std::string&>();
  if (text.size() > most_bytes) refuse(fmt::format("may be {} bytes long at most", most_bytes));
  return text;
}

// Some languages write every number with a point.
std::int64_t Field::integer(std::int64_t low, std::int64_t high) const {
  const double value = json().is_number() ? value_->get<double>() : NAN;
  if (value != std::floor(value) || value < static_cast<double>(low) ||
      value > static_cast<double>(high)) {
    refuse(fmt::format("must be a whole number from {} to {}", low, high));
  }
  return value_->is_number_float() && value >= 0x1p63 ? high : value_->get<std::int64_t>();
}

float Field::number(float low, float high) const {
  const double value = json().is_number() ? value_->get<double>() : NAN;
  if (!(value >= low && value <= high)) {
    refuse(fmt::format("must be a number from {} to {}", low, high));
  }
  return static_cast<float>(value);
}

std::vector<Token> Field::tokens() const {
  if (!json().is_array()) refuse("must be an array of token ids");
  std::vector<Token> ids;
  ids.reserve(value_->size());
  for (const OrderedJson& id : *value_) {
    if (!id.is_number_unsigned() || id.get<std::uint64_t>() > INT_MAX) {
      refuse("must hold only token ids");
    }
    ids.push_back(id.get<Token>());
  }
  return ids;
}

bool Field::flag_or(bool fallback) const {
  if (!*this) return fallback;
  if (!value_->is_boolean()) refuse("must be true or false");
  return value_->get<bool>();
}

void Field::refuse(std::string_view complaint) const {
  throw ApiError(400, fmt::format("{} {}", path_.empty() ? "the body" : path_, complaint), path_);
}

}  // namespace pd::server
