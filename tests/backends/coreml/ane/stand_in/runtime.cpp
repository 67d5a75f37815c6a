#include "backends/coreml/ane/stand_in/runtime.h"

#include <algorithm>
#include <bit>
#include <cctype>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <future>
#include <mutex>
#include <set>
#include <thread>

#include "backends/coreml/ane/stand_in/control.h"
#include "base/system.h"

namespace pd::stand_in {
namespace {

// What objc_getClass and object_getClass give. `side` is that of the methods found through it.
struct Class {
  std::string name;
  char side;
};

struct World {
  std::recursive_mutex mutex;
  std::uintptr_t last_id = 0x1000;
  std::map<Id, Object> objects;
  std::map<std::string, Id> classes;
  std::set<std::string> selectors;
  std::atomic<int> violations;
  // Last, so that its threads end before the rest goes.
  std::mutex threads_mutex;
  std::vector<std::future<void>> threads;
};

World& world() {
  static World instance;
  return instance;
}

thread_local std::vector<std::vector<Id>> pools;

Object& allocated(Id id) {
  const std::lock_guard lock(world().mutex);
  const auto found = world().objects.find(id);
  if (found == world().objects.end()) violation("something that is not a live object was used");
  return found->second;
}

Id class_object(const std::string& name, char side) {
  const std::lock_guard lock(world().mutex);
  Id& id = world().classes[side + name];
  if (!id) id = create("Class", Class{name, side});
  return id;
}

const std::string& name_of(Sel selector) {
  const std::lock_guard lock(world().mutex);
  for (const std::string& name : world().selectors) {
    if (&name == selector) return name;
  }
  violation("something that is not a selector was used");
}

Id class_of(Id id) {
  if (allocated(id).type != "Class") return class_object(allocated(id).type, '-');
  return class_object(state<Class>(id, "Class").name, '+');
}

Id alloc(Id self, Sel) {
  Id id = create(state<Class>(self, "Class").name);
  allocated(id).initialised = false;
  return id;
}

bool is_kind(Id self, Sel, Id type) {
  return object(self).type == state<Class>(type, "Class").name;
}

bool responds(Id self, Sel, Sel selector);

const Methods& methods() {
  static const Methods all = [] {
    Methods merged = {{"+NSObject alloc", method(alloc)},
                      {"+NSObject respondsToSelector:", method(responds)},
                      {"-NSObject respondsToSelector:", method(responds)},
                      {"-NSObject isKindOfClass:", method(is_kind)}};
    for (Methods part : {foundation_methods(), array_methods(), model_methods(), plan_methods()}) {
      merged.merge(part);
    }
    return merged;
  }();
  return all;
}

Method find_method(Id type, Sel selector) {
  const Class& found_in = state<Class>(type, "Class");
  const std::string& name = name_of(selector);
  if (name == "availableComputeDevices" && fault("system:13")) return nullptr;
  if (name == "setFunctionName:" && fault("system:14.0")) return nullptr;
  for (const std::string& owner : {found_in.name, std::string("NSObject")}) {
    const auto found = methods().find(found_in.side + owner + " " + name);
    if (found != methods().end()) return found->second;
  }
  return nullptr;
}

bool responds(Id self, Sel, Sel selector) { return find_method(class_of(self), selector); }

void* push_pool() {
  pools.emplace_back();
  return std::bit_cast<void*>(pools.size());
}

void pop_pool(void* token) {
  if (pools.empty() || std::bit_cast<std::size_t>(token) != pools.size()) {
    violation("a pool was popped out of order, or on another thread");
  }
  for (Id id : pools.back()) release(id);
  pools.pop_back();
}

struct BlockLayout {
  struct Descriptor {
    unsigned long reserved;
    unsigned long size;
    const char* signature;
  };
  void* isa;
  int flags;
  int reserved;
  Method invoke;
  const Descriptor* descriptor;
};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier): Apple's names.
extern "C" {

void* _NSConcreteStackBlock[32];

Id objc_getClass(const char* name) {
  if (name == std::string("MLComputePlan") && fault("system:14.0")) return nullptr;
  const bool known = std::ranges::any_of(methods(), [&](const auto& entry) {
    return entry.first.substr(1).starts_with(name + std::string(" "));
  });
  return known ? class_object(name, '-') : nullptr;
}

Id object_getClass(Id id) { return id ? class_of(id) : nullptr; }

Sel sel_registerName(const char* name) {
  const std::lock_guard lock(world().mutex);
  return const_cast<std::string*>(&*world().selectors.emplace(name).first);
}

Method class_getMethodImplementation(Id type, Sel selector) {
  if (const Method found = find_method(type, selector)) return found;
  violation(state<Class>(type, "Class").name + " does not recognise " + name_of(selector));
}

Id objc_retain(Id id) { return retain(id); }
void objc_release(Id id) { release(id); }
void* objc_autoreleasePoolPush() { return push_pool(); }
void objc_autoreleasePoolPop(void* token) { pop_pool(token); }

void pd_stand_in_count(Counts* counts) {
  {
    const std::lock_guard lock(world().threads_mutex);
    world().threads.clear();
  }
  const std::lock_guard lock(world().mutex);
  *counts = {.violations = world().violations,
             .objects = static_cast<int>(world().objects.size() - world().classes.size()),
             .surfaces = tally().surfaces,
             .compiles = tally().compiles,
             .predictions = tally().predictions,
             .backings_used = tally().backings_used,
             .backings_ignored = tally().backings_ignored};
}
}
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier)

void violation(const std::string& what) {
  ++world().violations;
  std::fprintf(stderr, "Core ML stand-in: %s\n", what.c_str());
  throw Exception();
}

Tally& tally() {
  static Tally instance;
  return instance;
}

bool fault(const std::string& place_and_kind) {
  return environment(kFaultVariable) == place_and_kind;
}

bool misbehave(const std::string& place) {
  while (fault(place + ":hang")) std::this_thread::sleep_for(std::chrono::seconds(1));
  if (fault(place + ":raise")) throw Exception();
  if (fault(place + ":crash")) std::abort();
  if (fault(place + ":chatter")) std::puts("E5RT has something to say");
  if (fault(place + ":kill") || fault(place + ":uncompiled"))
    std::fputs("ANECCompile() FAILED\n", stderr);
  if (fault(place + ":kill")) std::raise(SIGKILL);
  return fault(place + ":fail");
}

Object& object(Id id, std::string_view type) {
  Object& found = allocated(id);
  if (!found.initialised) violation("a " + found.type + " was used before its init");
  if (!type.empty() && found.type != type)
    violation("a " + found.type + " was used as a " + std::string(type));
  return found;
}

Id create(const std::string& type, std::any state, const std::map<std::string, Id>& held) {
  const std::lock_guard lock(world().mutex);
  for (const auto& entry : held) retain(entry.second);
  Id id = std::bit_cast<Id>(world().last_id += 16);
  world().objects[id] = {type, std::move(state), held};
  return id;
}

Id make(const std::string& type, std::any state, const std::map<std::string, Id>& held) {
  if (pools.empty()) violation("a " + type + " was autoreleased with no pool in place");
  return pools.back().emplace_back(create(type, std::move(state), held));
}

Id initialise(Id id, std::any state, const std::map<std::string, Id>& held) {
  Object& fresh = allocated(id);
  if (fresh.initialised) violation("a " + fresh.type + " was initialised twice");
  for (const auto& entry : held) retain(entry.second);
  fresh = {fresh.type, std::move(state), held, fresh.retains};
  return id;
}

Id retain(Id id) {
  const std::lock_guard lock(world().mutex);
  if (id) ++allocated(id).retains;
  return id;
}

void release(Id id) {
  const std::lock_guard lock(world().mutex);
  if (!id || --allocated(id).retains > 0) return;
  const auto gone = world().objects.extract(id);
  for (const auto& entry : gone.mapped().held) release(entry.second);
}

Id property(Id self, Sel selector) { return object(self).held.at(name_of(selector)); }

Id init(Id self, Sel) { return initialise(self); }

Block::Block(Id block, const std::string& arguments) {
  const auto* layout = static_cast<const BlockLayout*>(block);
  // With any other flag, the descriptor would have to hold more.
  if (!layout || layout->isa != static_cast<void*>(_NSConcreteStackBlock) ||
      layout->flags != 1 << 30 || layout->descriptor->size < sizeof(BlockLayout)) {
    violation("something that is not a stack block with a signature was used as a block");
  }
  std::string signature = layout->descriptor->signature;
  std::erase_if(signature, [](unsigned char letter) { return std::isdigit(letter); });
  if (signature != "v@?" + arguments) violation("a block has the signature " + signature);
  copy_.resize(layout->descriptor->size / sizeof(void*) + 1);
  std::memcpy(static_cast<void*>(copy_.data()), block, layout->descriptor->size);
  invoke_ = layout->invoke;
}

void run_later(std::function<void()> work) {
  const std::lock_guard lock(world().threads_mutex);
  std::erase_if(world().threads, [](const std::future<void>& thread) {
    return thread.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  });
  world().threads.push_back(std::async(std::launch::async, [work = std::move(work)]() noexcept {
    void* pool = push_pool();
    work();
    pop_pool(pool);
  }));
}

}  // namespace pd::stand_in
