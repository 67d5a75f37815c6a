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

// Each may be called on a runner's thread.
struct CoreMlReports {
  std::function<void(const std::string& line)> info = [](const std::string&) {};
  std::function<void(const std::string& line)> warn = [](const std::string&) {};
  // Bytes of the export written so far.
  std::function<void(std::uint64_t done, std::uint64_t total)> progress = [](auto, auto) {};
};

struct CoreMlOptions {
  ExportOptions shape;
  std::filesystem::path cache;  // for exports; empty for the user's own cache folder
  CoreMlReports reports;
};

}  // namespace pd
