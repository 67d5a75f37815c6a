#include "engine/trace_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <thread>

#include "base/error.h"
#include "base/files.h"
#include "base/mapped_file.h"

namespace pd {
namespace {

// Around the events. Together they tell our traces from other programs'.
constexpr std::string_view kTraceOpening = R"({"displayTimeUnit":"ms","traceEvents":)";
constexpr std::string_view kTraceClosing = R"(,"version":1})";

struct TraceTarget {
  std::FILE* stream = nullptr;      // if it is the process's own output
  std::filesystem::path replacing;  // if it is to get a new file; else it is opened and written to
};

[[noreturn]] void refuse_trace(const std::filesystem::path& path, std::string_view cause) {
  fail("cannot write the trace to {}: {}; name a new file in a writable folder", path.string(),
       cause);
}

// Unlike std::filesystem::canonical, this also follows a link to a file that is yet to be made.
std::filesystem::path follow_links(std::filesystem::path path) {
  std::error_code error;
  for (int hops = 0; hops < 64 && std::filesystem::is_symlink(path, error); ++hops) {
    path = path.parent_path() / std::filesystem::read_symlink(path, error);
  }
  return path;
}

// /dev/stdout may lead to a file that holds the answer by now, and the trace goes after it.
std::FILE* own_stream(const struct stat& file) {
  for (std::FILE* stream : {stdout, stderr}) {
    struct stat own = {};
    if (::fstat(::fileno(stream), &own) == 0 && own.st_dev == file.st_dev &&
        own.st_ino == file.st_ino) {
      return stream;
    }
  }
  return nullptr;
}

bool is_trace(const std::filesystem::path& path) {
  const MappedFile file(path);
  return file.text().starts_with(kTraceOpening) && file.text().ends_with(kTraceClosing);
}

TraceTarget find_trace_target(const std::filesystem::path& path) {
  struct stat file = {};
  if (::stat(path.c_str(), &file) == 0) {
    if (std::FILE* stream = own_stream(file)) return {.stream = stream};
    const bool regular = S_ISREG(file.st_mode);
    if (!regular && !S_ISFIFO(file.st_mode) && !S_ISCHR(file.st_mode)) {
      refuse_trace(path, S_ISDIR(file.st_mode) ? "it is a folder" : "it is a disk or a socket");
    }
    if (regular && file.st_size > 0 && !is_trace(path)) {
      fail("{} exists and is not a trace of ours; name another file for the trace, or delete it",
           path.string());
    }
    if (::access(path.c_str(), W_OK) != 0) refuse_trace(path, std::strerror(errno));
    if (!regular || file.st_size == 0) return {};
  } else if (errno != ENOENT) {
    refuse_trace(path, std::strerror(errno));
  }
  std::filesystem::path real = follow_links(path);
  const std::filesystem::path folder = real.has_parent_path() ? real.parent_path() : ".";
  if (::access(folder.c_str(), W_OK) != 0) refuse_trace(path, std::strerror(errno));
  return {.replacing = std::move(real)};
}

// Returns 0 or an errno. A reader that has left must not end the process, so the writing is done by
// a thread that blocks SIGPIPE, and takes it along when it ends.
int write_without_sigpipe(int descriptor, std::string_view bytes) {
  int cause = 0;
  std::thread([&] {
    sigset_t pipe;
    sigemptyset(&pipe);
    sigaddset(&pipe, SIGPIPE);
    ::pthread_sigmask(SIG_BLOCK, &pipe, nullptr);
    while (!bytes.empty() && cause == 0) {
      const ssize_t written = ::write(descriptor, bytes.data(), bytes.size());
      if (written >= 0) bytes.remove_prefix(written);
      if (written < 0 && errno != EINTR) cause = errno;
    }
  }).join();
  return cause;
}

}  // namespace

void check_trace_file(const std::filesystem::path& path) { find_trace_target(path); }

void write_trace_file(const std::filesystem::path& path, std::string_view events) {
  const std::string trace = fmt::format("{}{}{}", kTraceOpening, events, kTraceClosing);
  const TraceTarget target = find_trace_target(path);
  if (!target.replacing.empty()) return write_file(target.replacing, trace);

  if (target.stream) std::fflush(target.stream);
  const int descriptor = target.stream
                             ? ::fcntl(::fileno(target.stream), F_DUPFD_CLOEXEC, 0)
                             : ::open(path.c_str(), O_WRONLY | O_APPEND | O_NOCTTY | O_CLOEXEC);
  if (descriptor < 0) refuse_trace(path, std::strerror(errno));
#ifdef F_SETNOSIGPIPE  // macOS sends the signal to the process, and not to the thread.
  if (!target.stream) ::fcntl(descriptor, F_SETNOSIGPIPE, 1);
#endif
  const int cause = write_without_sigpipe(descriptor, trace);
  ::close(descriptor);
  if (cause != 0) refuse_trace(path, std::strerror(cause));
}

}  // namespace pd
