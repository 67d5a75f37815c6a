#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

namespace pd {

// The shape of the exported packages.
struct ExportOptions {
  enum class Attention { kGrouped, kHeadByHead };

  int chunk = 128;             // tokens in one call
  int context = 0;             // 0 for 2,048, or the model's if that is less
  int layers_per_package = 0;  // 0 to choose by the size of a layer
  bool int8 = false;           // per-channel int8 weights instead of f16
  Attention attention = Attention::kGrouped;
};

// What the prefill driver did in one step. A step of several layer groups counts its tokens once.
struct PrefillStatistics {
  int calls = 0;          // predictions: one for each chunk and package
  int tokens = 0;         // real ones
  int padded_tokens = 0;  // those added to fill the last chunk of each item
  double call_ms = 0;     // inside the predictions
  // The largest finite magnitude, against f16's 65,504. The simulator sees every op's result;
  // with Core ML only the packages' outputs can be seen.
  float largest_activation = 0;
};

// Each may be called on a runner's thread.
struct CoreMlReports {
  std::function<void(const std::string& line)> info = [](const std::string&) {};
  std::function<void(const std::string& line)> warn = [](const std::string&) {};
  // Bytes of the export written so far.
  std::function<void(std::uint64_t done, std::uint64_t total)> progress = [](auto, auto) {};
  // After each step that made a call, and before its results can be collected.
  std::function<void(const PrefillStatistics&)> step = [](const PrefillStatistics&) {};
};

struct CoreMlOptions {
  ExportOptions shape;
  std::filesystem::path cache;  // for exports; empty for the user's own cache folder
  CoreMlReports reports;
  bool may_export = true;  // if not, an export that is missing is an error
};

}  // namespace pd
