#include "backends/coreml/ane/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdint>
#include <cstring>
#include <optional>
#include <thread>

#include "base/error.h"
#include "base/system.h"

#ifdef __APPLE__
#include <mach-o/dyld.h>
extern "C" char** environ;
#endif

namespace pd::ane {
namespace {

pid_t spawn(std::vector<std::string>& command, const std::filesystem::path& log) {
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (std::string& word : command) words.push_back(word.data());
  words.push_back(nullptr);

  posix_spawn_file_actions_t files;
  ::posix_spawn_file_actions_init(&files);
  ::posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  ::posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, log.c_str(),
                                     O_WRONLY | O_CREAT | O_TRUNC, 0666);
  ::posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
  // This thread may have signals blocked, which the child would inherit.
  posix_spawnattr_t attributes;
  sigset_t none;
  sigemptyset(&none);
  ::posix_spawnattr_init(&attributes);
  ::posix_spawnattr_setsigmask(&attributes, &none);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);

  pid_t child = 0;
  const int error = ::posix_spawn(&child, words[0], &files, &attributes, words.data(), environ);
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&files);
  if (error) {
    fail("cannot run {}: {}; build or install the program again", command[0], std::strerror(error));
  }
  return child;
}

std::optional<Ending> wait_for(pid_t child, Clock::duration patience) {
  const Clock::time_point deadline = Clock::now() + patience;
  int status = 0;
  // A host program that ignores SIGCHLD makes this fail once the child has gone, with status 0.
  while (::waitpid(child, &status, WNOHANG) == 0) {
    if (Clock::now() >= deadline) return std::nullopt;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  if (WIFSIGNALED(status)) return Ending{.signal = WTERMSIG(status)};
  return Ending{.status = WEXITSTATUS(status)};
}

}  // namespace

Ending run_program(std::vector<std::string> command, const std::filesystem::path& log,
                   std::chrono::milliseconds deadline) {
  const pid_t child = spawn(command, log);
  if (const std::optional<Ending> ending = wait_for(child, deadline)) return *ending;
  ::kill(child, SIGKILL);
  // One that is stuck in a driver may not die, and must not hold us with it.
  wait_for(child, std::chrono::seconds(5));
  return {.timed_out = true};
}

}  // namespace pd::ane
