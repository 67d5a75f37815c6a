#pragma once

#include <functional>
#include <optional>
#include <string>

#include "backends/coreml/ane/objc.h"

// Methods that take a block. Each function runs `call`, which passes its argument on as the block.
// What a handler throws is carried round the framework's frames and thrown again here.
namespace pd::ane {

using BlockCall = std::function<void(Id block)>;

// For a method that calls ^(id result, NSError* error) once, on any thread. Waits for that, and has
// `use` run there, while the result is sure to exist. If there is none, returns the reason.
std::optional<std::string> await_result(const ObjC& objc, const BlockCall& call,
                                        const std::function<void(Id result)>& use);

// For a method that calls ^(const void* bytes, NSInteger size) before it returns.
void with_bytes(const ObjC& objc, const BlockCall& call,
                const std::function<void(const void* bytes, Integer size)>& use);

}  // namespace pd::ane
