#pragma once

#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "text/grammar/rules.h"
#include "text/grammar/schema.h"
#include "text/grammar/string_rules.h"
#include "text/reply/syntax.h"

namespace pd::grammar {

// Turns schemas into rules: one for each alternative that a value has. Throws UsageError.
class Compiler {
 public:
  // Values are written as `syntax` writes arguments, which by default is as JSON.
  explicit Compiler(CallSyntax syntax = {}) : syntax_(std::move(syntax)) {}

  Schemas& schemas() { return schemas_; }
  Builder& builder() { return build_; }

  // Both must be possible.
  int document(const Schema& schema, int next);
  int arguments(const Tool& tool, int next);

  // With `unchecked` filled in, if the rules allow more than the schemas do.
  Rules finish(int start) &&;

 private:
  enum class Role {
    kValue,
    kArguments,  // an object as Python's keywords, or between tags
    kText,       // between tags: a string without quotes, and its closing tag
    kNotText,    // between tags: any other value
  };
  using Rule = std::pair<Parts, Role>;

  int value(const Parts& parts, int next, Role role = Role::kValue);
  void fill(int rule, const Parts& parts, Role role);

  bool allows(const Parts& parts, const Constant& constant);
  void add_constant(int rule, const Constant& constant, Role role);
  void spell(int node, std::string_view text);
  int number(const Bounds& bounds);
  int string(const Parts& parts, const Bounds& bounds, Role role);
  int array(const Parts& parts, const Bounds& bounds);
  std::optional<int> set_of_constants(const Parts& items, const Bounds& bounds);
  int object(const Parts& parts, const Bounds& bounds, Role role);
  int other_members(const Parts& parts, const std::vector<std::string>& names, Role role,
                    int close);
  std::optional<Language> strings_of(const Parts& parts);
  Language both(const Language& a, const Language& b);
  // With the name that `key` gives, before the node that it is given.
  template <class Key>
  int member(const Key& key, const Parts& values, Role role, int next);

  bool is_tagged(Role role) const {
    return role == Role::kArguments && syntax_.notation == Notation::kTagged;
  }
  bool has_bare_keys(Role role) const {
    return role == Role::kArguments || syntax_.notation == Notation::kBraces;
  }
  bool has_python_words() const {
    return syntax_.notation == Notation::kPython || syntax_.notation == Notation::kTagged;
  }
  int comma(int next, Role role = Role::kValue);
  // What a string without escapes cannot hold.
  std::vector<std::string> string_ends(Role role) const;

  CallSyntax syntax_;
  std::shared_ptr<Schemas> owner_ = std::make_shared<Schemas>();
  Schemas& schemas_ = *owner_;
  Builder build_;
  Strings languages_{build_};
  bool is_exact_ = true;
  std::size_t checking_steps_ = 0;
  std::map<Rule, int> rules_;
  std::vector<const std::pair<const Rule, int>*> waiting_;  // rules yet to be filled
  std::vector<std::pair<int, Tool>> documents_;             // the answer has no name
  std::map<std::tuple<Fixed, Fixed, bool>, int> numbers_;
  std::map<std::tuple<int, int, std::vector<const Language*>, Role>, int> strings_;
};

}  // namespace pd::grammar
