#pragma once

#include <map>
#include <string>
#include <string_view>

#include "base/json.h"

namespace pd {

// The tools that may be called, with the types of their arguments.
class ToolTable {
 public:
  struct Entry {
    std::string name;
    std::map<std::string, unsigned, std::less<>> listed;
    unsigned others = 0;

    // A mask of JsonType, which is never empty.
    unsigned types_of(std::string_view key) const;
  };

  // `parameters` is a JSON schema. What is unclear in it allows every type.
  void add(const std::string& name, const OrderedJson& parameters);

  const Entry* find(std::string_view name) const;
  bool has_prefix(std::string_view start) const;

 private:
  std::map<std::string, Entry, std::less<>> entries_;
};

}  // namespace pd
