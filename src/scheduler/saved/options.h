#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <string>

namespace pd::saved {

inline constexpr std::size_t kDefaultLimit = std::size_t{10} << 30;

struct Options {
  std::filesystem::path folder;  // if empty, nothing is saved
  std::size_t limit = kDefaultLimit;
  std::string identity;  // of all that KV depends on, but for tokens and salt
  // Called on any thread, at most once by the saver and once by the restorer.
  std::function<void(const std::string& line)> warn = [](const std::string&) {};
  // How much KV goes to or from the runner at a time, where the model allows that.
  std::size_t piece_bytes = 32 << 20;
};

}  // namespace pd::saved
