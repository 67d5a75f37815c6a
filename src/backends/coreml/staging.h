#pragma once

#include <filesystem>
#include <functional>

namespace pd::coreml {

// The sole right, among threads and processes, to replace a folder, and a hidden folder beside it
// in which to make the replacement. The right ends with the process, and whoever has it next
// clears up what was left. Throws Error or std::filesystem::filesystem_error.
class Staging {
 public:
  // Calls `waiting` every so often while another has the right. It may throw.
  Staging(const std::filesystem::path& target, const std::function<void()>& waiting);
  ~Staging();
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  // Not yet created.
  std::filesystem::path folder() const { return work_ / "new"; }
  // Puts folder() in the target's place, and deletes what was there.
  void commit();

  // Deletes what killed processes left in `parent`, whatever their targets were.
  static void sweep(const std::filesystem::path& parent);

 private:
  bool try_lock();

  std::filesystem::path target_;
  std::filesystem::path work_;
  std::filesystem::path lock_;
  int descriptor_ = -1;
};

}  // namespace pd::coreml
