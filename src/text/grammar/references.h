#pragma once

#include <map>
#include <string>

#include "base/json.h"

namespace pd::grammar {

// Finds what a `$ref` names within one document, which must outlive it. Nothing is fetched.
class References {
 public:
  explicit References(const OrderedJson& root) : root_(root) { scan(root, root); }

  // The nearest schema around one with a `$ref` that has an address of its own.
  const OrderedJson* scope_of(const OrderedJson& schema) const { return scopes_.at(&schema); }
  // Null if it is not there.
  const OrderedJson* find(const OrderedJson& scope, const std::string& target) const;

 private:
  void scan(const OrderedJson& json, const OrderedJson& outer);

  const OrderedJson& root_;
  std::map<std::string, const OrderedJson*> named_;  // by `$id`, or by # and an anchor
  std::map<const OrderedJson*, const OrderedJson*> scopes_;
};

}  // namespace pd::grammar
