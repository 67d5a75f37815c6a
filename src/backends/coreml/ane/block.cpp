#include "backends/coreml/ane/block.h"

#include <condition_variable>
#include <exception>
#include <mutex>

namespace pd::ane {
namespace {

struct Descriptor {
  unsigned long reserved;
  unsigned long size;
  const char* signature;
};

// Clang's layout of a block on the stack. A framework may copy it byte for byte.
template <class... Args>
struct Block {
  static constexpr int kHasSignature = 1 << 30;

  void* isa;
  int flags = kHasSignature;
  int reserved = 0;
  void (*invoke)(void*, Args...) = [](void* self, Args... args) {
    (*static_cast<Block*>(self)->body)(args...);
  };
  const Descriptor* descriptor;
  const std::function<void(Args...)>* body;
};

// Static, because a copy of a block may be released after its call has returned.
constexpr Descriptor kResultBlock = {0, sizeof(Block<Id, Id>), "v24@?0@8@16"};
constexpr Descriptor kBytesBlock = {0, sizeof(Block<const void*, Integer>), "v24@?0r^v8q16"};

// Runs `call` with a block that runs `body`, and waits until that has happened.
template <class... Args>
void run_block(const ObjC& objc, const Descriptor& descriptor, const BlockCall& call,
               const std::function<void(Args...)>& body) {
  std::mutex mutex;
  std::condition_variable changed;
  bool called = false;
  std::exception_ptr thrown;
  const std::function<void(Args...)> guarded = [&](Args... args) {
    try {
      const Pool pool(objc);
      body(args...);
    } catch (...) {
      thrown = std::current_exception();
    }
    const std::lock_guard lock(mutex);
    called = true;
    changed.notify_one();
  };
  Block<Args...> block = {.isa = objc.symbol<void>("_NSConcreteStackBlock"),
                          .descriptor = &descriptor,
                          .body = &guarded};
  call(&block);
  std::unique_lock lock(mutex);
  changed.wait(lock, [&] { return called; });
  if (thrown) std::rethrow_exception(thrown);
}

}  // namespace

std::optional<std::string> await_result(const ObjC& objc, const BlockCall& call,
                                        const std::function<void(Id)>& use) {
  std::optional<std::string> failure;
  const std::function<void(Id, Id)> handler = [&](Id result, Id error) {
    if (result) {
      use(result);
    } else {
      failure = objc.describe(error);
    }
  };
  run_block(objc, kResultBlock, call, handler);
  return failure;
}

void with_bytes(const ObjC& objc, const BlockCall& call,
                const std::function<void(const void*, Integer)>& use) {
  run_block(objc, kBytesBlock, call, use);
}

}  // namespace pd::ane
