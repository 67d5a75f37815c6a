#include "cli/input.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <utility>

#include "base/error.h"
#include "base/files.h"

namespace pd::cli {
namespace {

constexpr std::chrono::milliseconds kQuietWait{2000};

enum class Pipe { kEmpty, kSilent, kHoldsText };  // a silent one is still open

// Takes nothing from it. A terminal counts as empty.
Pipe look_at_input(std::chrono::milliseconds patience) {
  struct stat info = {};
  if (::fstat(STDIN_FILENO, &info) != 0) return Pipe::kEmpty;
  if (S_ISREG(info.st_mode)) {
    return ::lseek(STDIN_FILENO, 0, SEEK_CUR) < info.st_size ? Pipe::kHoldsText : Pipe::kEmpty;
  }
  if (!S_ISFIFO(info.st_mode) && !S_ISSOCK(info.st_mode)) return Pipe::kEmpty;
  pollfd input = {STDIN_FILENO, POLLIN, 0};
  if (::poll(&input, 1, static_cast<int>(patience.count())) <= 0) return Pipe::kSilent;
  int bytes = 0;
  return ::ioctl(STDIN_FILENO, FIONREAD, &bytes) == 0 && bytes > 0 ? Pipe::kHoldsText
                                                                   : Pipe::kEmpty;
}

// As "-", /dev/stdin, or the file that was redirected.
bool is_standard_input(const std::string& file) {
  struct stat named = {};
  struct stat input = {};
  return file == "-" || (::stat(file.c_str(), &named) == 0 && ::fstat(STDIN_FILENO, &input) == 0 &&
                         named.st_dev == input.st_dev && named.st_ino == input.st_ino);
}

// A parent may hand down a pipe that does not block, whose pauses would then be errors.
class BlockingInput {
 public:
  BlockingInput() { ::fcntl(STDIN_FILENO, F_SETFL, flags_ & ~O_NONBLOCK); }
  ~BlockingInput() { ::fcntl(STDIN_FILENO, F_SETFL, flags_); }
  BlockingInput(const BlockingInput&) = delete;
  BlockingInput& operator=(const BlockingInput&) = delete;

 private:
  int flags_ = ::fcntl(STDIN_FILENO, F_GETFL);
};

// Waits for the end of a pipe, however slow, and says so.
std::string read_patiently(std::string (*read)(const std::filesystem::path&),
                           const std::string& file, Console& console) {
  std::error_code ignored;
  if (!is_standard_input(file) ||
      (file != "-" && std::filesystem::is_regular_file(file, ignored))) {
    return read(file);
  }
  const BlockingInput blocking;
  std::future<std::string> text = std::async(std::launch::async, read, "-");
  if (text.wait_for(kQuietWait) == std::future_status::timeout && !::isatty(STDIN_FILENO)) {
    console.info("waiting for standard input to end; if nothing is to be piped in, add </dev/null");
  }
  return text.get();
}

void need_a_pipe() {
  if (::isatty(STDIN_FILENO))
    fail<UsageError>(
        "give the text as an argument, or with --file; for a conversation, use `pd-engine chat`");
}

// Text cannot join ids, so there is nothing to wait long for.
void refuse_piped_text(Console& console) {
  const Pipe pipe = look_at_input(kQuietWait);
  if (pipe == Pipe::kHoldsText) {
    fail<UsageError>(
        "--ids cannot be joined with the text on standard input; leave one out, or add </dev/null");
  }
  if (pipe == Pipe::kSilent) {
    console.warn("standard input is not read beside --ids; add </dev/null to start at once");
  }
}

void append_paragraph(std::string& text, const std::string& part) {
  if (part.empty()) return;
  while (!text.empty() && !text.ends_with("\n\n")) text += '\n';
  text += part;
}

}  // namespace

void secure_standard_input() {
  const int flags = ::fcntl(STDIN_FILENO, F_GETFL);
  if (flags >= 0 && (flags & O_ACCMODE) != O_WRONLY) return;  // nohup leaves it write-only
  if (const int null = ::open("/dev/null", O_RDONLY); null > STDIN_FILENO) {
    ::dup2(null, STDIN_FILENO);
    ::close(null);
  }
}

std::string read_prompt(const PromptArguments& prompt, Piped piped, Console& console) {
  if (!prompt.ids.empty()) {
    if (piped == Piped::kRead) refuse_piped_text(console);
    return "";
  }
  if (!prompt.text && prompt.files.empty()) need_a_pipe();
  // The pipe is read last, so that a fault in another part does not wait for it.
  const std::string question = prompt.text ? decode_text(*prompt.text, "the prompt") : "";
  std::string documents;
  std::vector<std::string> empty_files;
  bool input_is_read = false;
  for (const std::string& file : prompt.files) {
    if (is_standard_input(file) && std::exchange(input_is_read, true)) continue;
    const std::string part = read_patiently(read_text_file, file, console);
    if (part.find_first_not_of(prompt.raw ? "" : " \t\r\n") == std::string::npos) {
      empty_files.push_back(file == "-" ? "standard input" : file);
    } else {
      append_paragraph(documents, part);
    }
  }
  std::string text;
  if (piped == Piped::kRead && !input_is_read && !::isatty(STDIN_FILENO)) {
    text = read_patiently(read_text_file, "-", console);
  }
  append_paragraph(text, documents);
  append_paragraph(text, question);

  if (text.empty() && !empty_files.empty()) {
    fail("{} is empty, so there is no prompt; check what should have written it",
         empty_files.front());
  }
  if (text.empty() && !prompt.text) {
    fail<UsageError>("there is no prompt; give one as an argument, or with --file or --ids");
  }
  for (const std::string& file : empty_files) {
    console.warn(fmt::format("{} is empty, so the prompt has nothing from it", file));
  }
  return text;
}

std::string read_exact_text(const PromptArguments& prompt, Console& console) {
  if (prompt.text) return *prompt.text;
  if (prompt.files.empty()) need_a_pipe();
  return read_patiently(read_file, prompt.files.empty() ? "-" : prompt.files.front(), console);
}

void warn_of_unread_input(const PromptArguments& prompt, Console& console) {
  if (std::ranges::any_of(prompt.files, is_standard_input)) return;
  if (look_at_input({}) == Pipe::kEmpty) return;
  console.warn("standard input was not read; name it with --file -, or add </dev/null");
}

}  // namespace pd::cli
