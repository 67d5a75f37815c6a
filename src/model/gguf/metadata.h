#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/types.h"
#include "model/gguf/cursor.h"

namespace pd::gguf {

// The keys and values of a header, left where they lie in the file. A value of the wrong kind, or
// out of range, throws an Error that names its key.
class Metadata {
 public:
  Metadata() = default;
  // Reads `count` records. The cursor's bytes and name must outlive this.
  Metadata(Cursor& cursor, std::uint64_t count);

  bool has(std::string_view key) const { return values_.contains(key); }
  bool is_list(std::string_view key) const;
  bool is_zero(std::string_view key) const;  // the number 0, or false
  std::vector<std::string_view> keys() const;

  // Any type of number will do. Without a fallback, the key must be there.
  double number(std::string_view key, double low, double high,
                std::optional<double> fallback = {}) const;
  int integer(std::string_view key, int low, int high, std::optional<int> fallback = {}) const;
  std::optional<bool> flag(std::string_view key) const;
  std::optional<std::string_view> text(std::string_view key) const;
  // The id under tokenizer.ggml.ROLE_token_id, unless it stands for none.
  std::optional<Token> token(std::string_view role, std::optional<Token> fallback = {}) const;

  // Both are empty for an absent key.
  std::vector<float> numbers(std::string_view key) const;
  std::vector<std::string_view> texts(std::string_view key) const;

  [[noreturn]] void reject(std::string_view key, std::string_view wanted) const;
  [[noreturn]] void refuse(std::string_view feature, std::string_view remedy) const;

 private:
  struct Value {
    std::uint32_t type = 0;              // of the items, for a list
    std::optional<std::uint64_t> count;  // for a list
    std::string_view bytes;              // the items
  };

  static Value read_value(Cursor& cursor, std::uint32_t type, int depth);
  const Value* find(std::string_view key) const;
  std::optional<double> lone_number(std::string_view key) const;

  std::string_view file_;
  std::map<std::string_view, Value> values_;
};

}  // namespace pd::gguf
