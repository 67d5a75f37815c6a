#pragma once

#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "base/error.h"
#include "base/json.h"

namespace pd {

// Checked access to one JSON object. A null value counts as absent.
class Fields {
 public:
  Fields(const Json& object, std::string file) : object_(object), file_(std::move(file)) {}

  const std::string& file() const { return file_; }
  const Json& json() const { return object_; }
  bool mentions(const char* key) const { return object_.contains(key); }
  const Json* find(const char* key) const {
    const auto found = object_.find(key);
    return found == object_.end() || found->is_null() ? nullptr : &*found;
  }

  double number(const char* key, double low, double high,
                std::optional<double> fallback = {}) const {
    const Json* value = find(key);
    if (!value && fallback) return *fallback;
    if (!value || !value->is_number() || value->get<double>() < low ||
        value->get<double>() > high) {
      reject(key, fmt::format("a number from {} to {}", low, high));
    }
    return value->get<double>();
  }
  int integer(const char* key, int low, int high, std::optional<double> fallback = {}) const {
    const double value = number(key, low, high, fallback);
    if (value != std::floor(value)) reject(key, "a whole number");
    return static_cast<int>(value);
  }
  bool flag(const char* key, bool fallback = false) const {
    const Json* value = find(key);
    if (value && !value->is_boolean()) reject(key, "true or false");
    return value ? value->get<bool>() : fallback;
  }
  std::string text(const char* key, const std::string& fallback = "") const {
    const Json* value = find(key);
    if (value && !value->is_string()) reject(key, "a string");
    return value ? value->get<std::string>() : fallback;
  }

  [[noreturn]] void reject(const char* key, std::string_view wanted) const {
    fail("{}: \"{}\" {} be {}; mend it or get a fresh copy", file_, key,
         find(key) ? "must" : "is missing and must", wanted);
  }
  [[noreturn]] void refuse(std::string_view feature, std::string_view remedy) const {
    fail("{}: {} is not supported; {}", file_, feature, remedy);
  }

 private:
  const Json& object_;
  std::string file_;
};

}  // namespace pd
