#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

// Objective-C and Foundation from plain C++. Nothing here needs Apple's headers or is linked.
namespace pd::ane {

using Id = void*;             // an object or a class
using Integer = long;         // NSInteger
using Count = unsigned long;  // NSUInteger

// Owns one retain of an object.
using Ref = std::unique_ptr<void, void (*)(Id)>;

// A selector that takes `Arguments` arguments; any other does not compile.
template <std::size_t Arguments>
struct Selector {
  consteval Selector(const char* text) : name(text) {
    std::size_t colons = 0;
    for (const char letter : std::string_view(text)) colons += letter == ':';
    if (colons != Arguments) throw Error("the arguments do not match the selector");
  }
  const char* name;
};

// The loaded frameworks. Any thread may use it. Objects that its functions return belong to the
// innermost Pool, unless they come as a Ref.
class ObjC {
 public:
  // Opens the system's frameworks, or `stand_in` if that is not empty. Throws Error.
  explicit ObjC(const std::filesystem::path& stand_in, bool cpu_only = false);

  const std::filesystem::path& stand_in() const { return stand_in_; }
  bool cpu_only() const { return cpu_only_; }  // as in AneOptions

  // A C function or the address of a variable. Throws Error if no framework has it.
  template <class T>
  T* symbol(const char* name) const {
    return reinterpret_cast<T*>(find_symbol(name));
  }

  bool has_class(const char* name) const { return get_class_(name) != nullptr; }
  Id type(const char* name) const;  // Throws Error if there is no such class.
  bool responds(Id object, const char* selector) const;
  bool is_a(Id object, const char* class_name) const;

  // The result and the arguments must have the method's own types. A nil receiver, and an
  // Objective-C exception, throw Error.
  template <class Result = Id, class... Args>
  Result send(Id receiver, Selector<sizeof...(Args)> selector, Args... args) const {
    if (!receiver) fail("Core ML gave nothing to send {} to; use another device", selector.name);
    void* name = register_selector_(selector.name);
    try {
      const auto method = implementation_(class_of_(receiver), name);
      return reinterpret_cast<Result (*)(Id, void*, Args...)>(method)(receiver, name, args...);
    } catch (...) {
      fail("Core ML raised an exception in {}; use another device", selector.name);
    }
  }

  // Takes over what alloc and init gave.
  Ref adopt(Id object) const { return {object, release_}; }
  Ref retain(Id object) const { return adopt(retain_(object)); }
  Id allocate(const char* class_name) const { return send(type(class_name), "alloc"); }
  Ref create(const char* class_name) const { return adopt(send(allocate(class_name), "init")); }

  Id string(const std::string& utf8) const;
  Id folder_url(const std::filesystem::path& path) const;
  Id numbers(const std::vector<Integer>& values) const;
  Id dictionary(const std::map<std::string, Id>& entries) const;

  std::string text(Id string) const;
  std::vector<Id> elements(Id array) const;
  std::vector<Integer> integers(Id array) const;
  // An NSError's description, as one line; it may be nil.
  std::string describe(Id error) const;

  // Such as "Version 14.4 (Build 23E214)".
  std::string system_version() const;

 private:
  friend class Pool;
  using Method = void (*)();

  void* find_symbol(const char* name) const;

  std::filesystem::path stand_in_;
  bool cpu_only_;
  std::vector<void*> libraries_;  // never closed: Objective-C classes cannot be unloaded
  Id (*get_class_)(const char*);
  Id (*class_of_)(Id);
  void* (*register_selector_)(const char*);
  Method (*implementation_)(Id, void*);
  Id (*retain_)(Id);
  void (*release_)(Id);
  void* (*push_pool_)();
  void (*pop_pool_)(void*);
};

// An autorelease pool. Without one round each call, a thread keeps every IOSurface it was given.
class Pool {
 public:
  explicit Pool(const ObjC& objc) : objc_(objc), token_(objc.push_pool_()) {}
  ~Pool() { objc_.pop_pool_(token_); }
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

 private:
  const ObjC& objc_;
  void* token_;
};

}  // namespace pd::ane
