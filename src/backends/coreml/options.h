#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

namespace pd {

// The shape of the exported packages.
struct ExportOptions {
  enum class Attention { kGrouped, kHeadByHead };
  enum class Weights { kF16, kInt8, kPalette8, kPalette4 };
  static constexpr std::array kWeightNames = {"f16", "q8", "palette8", "palette4"};

  int chunk = 128;             // tokens in one call
  int context = 0;             // 0 for 16,384, or 2,048 on macOS 14, or the model's if that is less
  int layers_per_package = 0;  // 0 to choose by the size of a layer
  Weights weights = Weights::kF16;
  Attention attention = Attention::kGrouped;
  // The earliest that must run them. 14 has one capacity and no palettes. 0 is 15, unless `ane`
  // finds that the system cannot run that.
  int macos = 0;

  const char* weights_name() const { return kWeightNames.at(static_cast<std::size_t>(weights)); }
};

// What the prefill driver did in one step. A step of several layer groups counts its tokens once.
struct PrefillStatistics {
  int calls = 0;          // predictions: one for each chunk and package
  int tokens = 0;         // real ones
  int padded_tokens = 0;  // those added to fill the last chunk of each item
  double call_ms = 0;     // inside the predictions
  // The largest finite magnitude; a product overflows at 32,768. The simulator sees every op's
  // result, and Core ML those that the packages watch.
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
  int disk_copies = 1;     // of the export, that its use will come to
};

}  // namespace pd
