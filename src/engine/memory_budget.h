#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>

#include "base/error.h"
#include "engine/devices.h"
#include "model/model.h"

namespace pd {

// Bytes, by MemoryNeed::memory.
using MemoryClaims = std::map<std::string, std::size_t>;

// A model that would not fit even with no other loaded. The message has only sizes.
class OverBudget : public Error {
 public:
  using Error::Error;
};

// How much of each device's memory models may take together, and what one model gets of that.
// For one thread at a time. It must first see each device before any model is loaded on it.
class MemoryBudget {
 public:
  // By default, nine tenths of what is free. A model that is `alone` gets all that it can use.
  MemoryBudget(std::optional<std::size_t> each, bool alone);

  struct Fit {
    EngineOptions options;  // with the decoder named, and KV held to its share
    MemoryClaims claims;
  };
  // Both throw OverBudget.
  Fit fit(EngineOptions options, const Model& model);
  // What reading the files will take, before `fit` can be asked: nothing, unless they are
  // converted.
  MemoryClaims to_open(const EngineOptions& options, const ModelSpec& spec);

  std::size_t of(const std::string& memory) const { return budgets_.at(memory); }

 private:
  Fit take_all(EngineOptions options, const Model& model, std::span<const Placement> devices);
  std::size_t note(const std::string& memory, std::size_t free);
  void require(const std::string& memory, std::size_t bytes) const;

  std::optional<std::size_t> each_;
  bool alone_;
  MemoryClaims budgets_;
};

}  // namespace pd
