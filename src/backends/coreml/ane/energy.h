#pragma once

#include <filesystem>
#include <memory>
#include <optional>

namespace pd {

struct Joules {
  double neural_engine = 0;
  double gpu = 0;
  double cpu = 0;

  double total() const { return neural_engine + gpu + cpu; }
};

// What the whole chip has used, by Apple's own estimate, whoever used it. It reads the counters
// that powermetrics does, which needs no root but is not a public API. For one thread.
class EnergyMeter {
 public:
  // `stand_in` is as AneOptions::runtime. Never throws Error.
  explicit EnergyMeter(const std::filesystem::path& stand_in);
  ~EnergyMeter();

  // Since the last call. Nothing on the first, or if the system has no such counters.
  std::optional<Joules> take();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace pd
