#pragma once

#include <any>
#include <atomic>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

// The stand-in's Objective-C runtime. An Id is a number that is never used twice, so that a freed
// object, or anything else that is not an object, is always noticed.
namespace pd::stand_in {

using Id = void*;
using Sel = void*;

// What a real framework would raise. Like an NSException, it is no std::exception.
struct Exception {};

// The caller broke a rule.
[[noreturn]] void violation(const std::string& what);

struct Tally {
  std::atomic<int> surfaces, compiles, predictions, backings_used, backings_ignored;
};
Tally& tally();

bool fault(const std::string& place_and_kind);
// Hangs, dies or raises if told to at this place. Returns whether to fail with an NSError.
bool misbehave(const std::string& place);

struct Object {
  std::string type;
  std::any state;
  std::map<std::string, Id> held;  // retained; a property is held under its selector
  int retains = 1;
  bool initialised = true;
};

// A violation unless `id` is a live, initialised object, and of `type` if one is given.
Object& object(Id id, std::string_view type = "");
template <class T>
T& state(Id id, std::string_view type) {
  return std::any_cast<T&>(object(id, type).state);
}

// The caller owns the result of `create`; the innermost pool owns that of `make`.
Id create(const std::string& type, std::any state = {}, const std::map<std::string, Id>& held = {});
Id make(const std::string& type, std::any state = {}, const std::map<std::string, Id>& held = {});
// Fills in what alloc gave.
Id initialise(Id id, std::any state = {}, const std::map<std::string, Id>& held = {});
Id retain(Id id);
void release(Id id);

// Methods by "+Class selector" or "-Class selector". Those of NSObject are inherited.
using Method = void (*)();
using Methods = std::map<std::string, Method>;
template <class Result, class... Args>
Method method(Result (*function)(Id, Sel, Args...)) {
  return reinterpret_cast<Method>(function);
}
Id property(Id self, Sel selector);
Id init(Id self, Sel selector);

Methods foundation_methods();
Methods array_methods();
Methods model_methods();
Methods plan_methods();

// A heap copy of a block, after checking that it takes arguments of this encoding, such as "@@".
class Block {
 public:
  Block(Id block, const std::string& arguments);

  template <class... Args>
  void operator()(Args... args) {
    reinterpret_cast<void (*)(void*, Args...)>(invoke_)(static_cast<void*>(copy_.data()), args...);
  }

 private:
  std::vector<void*> copy_;
  Method invoke_;
};

// Runs `work` on another thread, in a pool of its own.
void run_later(std::function<void()> work);

// Foundation's objects.
Id make_string(const std::string& text);
Id make_url(const std::string& path);
Id make_array(const std::vector<Id>& elements);
Id make_numbers(const std::vector<long>& values);
Id make_dictionary(const std::map<std::string, Id>& entries);
Id make_error(const std::string& description);
std::string text_of(Id string);
std::string path_of(Id url);
std::vector<long> numbers_of(Id array);
const std::map<std::string, Id>& entries_of(Id dictionary);

}  // namespace pd::stand_in
