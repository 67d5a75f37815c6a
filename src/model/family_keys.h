#pragma once

#include <memory>

#include "model/config_fields.h"
#include "model/families.h"

namespace pd {

inline constexpr std::string_view kOtherModel = "use another model";

// A config's keys in one spelling, over its family's defaults.
class FamilyKeys : public Fields {
 public:
  FamilyKeys(const Fields& text, const ModelFamily& family);

  const ModelFamily& family() const { return family_; }
  const Json& known() const { return known_; }
  bool knows(const char* key) const { return known_.contains(key); }
  // Whether the family has the key, and it has a value. If not, the next three give false, 0 and 1.
  bool uses(const char* key) const { return knows(key) && find(key); }
  bool is_on(const char* key) const { return uses(key) && flag(key); }
  int count(const char* key, int most) const { return uses(key) ? integer(key, 0, most) : 0; }
  float factor(const char* key) const {
    return uses(key) ? static_cast<float>(number(key, 1e-6, 1e6)) : 1;
  }

  // Null, or a list with an entry for each layer.
  const Json* by_layer(const char* key) const;
  // Whether the list of numbers under `key` has this one.
  bool lists(const char* key, int layer) const;
  // Refuses the key if it has any value but these.
  void allow_only(const char* key, std::initializer_list<Json> values) const;

 private:
  FamilyKeys(std::unique_ptr<Json> settings, const Fields& text, const ModelFamily& family);

  std::unique_ptr<Json> settings_;
  const ModelFamily& family_;
  Json known_;
};

}  // namespace pd
