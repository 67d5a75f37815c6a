#include "backends/coreml/staging.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <thread>
#include <vector>

#include "base/error.h"

namespace pd::coreml {
namespace {

namespace fs = std::filesystem;

constexpr const char* kWorkSuffix = ".pd-partial";
constexpr const char* kLockSuffix = ".pd-lock";

fs::path hidden_beside(const fs::path& target, const char* suffix) {
  return target.parent_path() / ("." + target.filename().string() + suffix);
}

}  // namespace

Staging::Staging(const fs::path& target, const std::function<void()>& waiting)
    : target_(target),
      work_(hidden_beside(target, kWorkSuffix)),
      lock_(hidden_beside(target, kLockSuffix)) {
  fs::create_directories(target.parent_path());
  while (!try_lock()) {
    waiting();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  std::error_code ignored;
  fs::remove_all(work_, ignored);
}

Staging::~Staging() {
  std::error_code ignored;
  fs::remove_all(work_, ignored);
  ::unlink(lock_.c_str());
  ::close(descriptor_);
}

bool Staging::try_lock() {
  descriptor_ = ::open(lock_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
  if (descriptor_ < 0)
    fail("cannot write in {}: {}", lock_.parent_path().string(), std::strerror(errno));
  const int cause = ::flock(descriptor_, LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
  // A holder unlinks the file as it lets go, and a lock on that file then excludes nobody.
  struct stat held = {};
  struct stat named = {};
  if (cause == 0 && ::fstat(descriptor_, &held) == 0 && ::stat(lock_.c_str(), &named) == 0 &&
      held.st_ino == named.st_ino) {
    return true;
  }
  ::close(descriptor_);
  if (cause != 0 && cause != EWOULDBLOCK && cause != EINTR) {
    fail("cannot lock {}: {}; use a folder on a local disk", lock_.string(), std::strerror(cause));
  }
  return false;
}

void Staging::commit() {
  if (fs::exists(fs::symlink_status(target_))) fs::rename(target_, work_ / "old");
  fs::rename(folder(), target_);
}

void Staging::sweep(const fs::path& parent) {
  std::vector<fs::path> targets;
  for (const fs::directory_entry& entry : fs::directory_iterator(parent)) {
    if (entry.path().extension() == kWorkSuffix) {
      targets.push_back(parent / entry.path().stem().string().substr(1));
    }
  }
  for (const fs::path& target : targets) {
    try {
      const Staging cleared(target, [] { fail("it is in use"); });
    } catch (const Error&) {
      continue;  // Its maker is alive, or is another user.
    }
  }
}

}  // namespace pd::coreml
