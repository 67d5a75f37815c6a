#include "cli/keyboard.h"

#include <sys/select.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/system.h"
#include "base/utf8.h"

namespace pd::cli {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kPasteBegins = "\x1b[200~";
constexpr std::string_view kPasteEnds = "\x1b[201~";
constexpr std::size_t kMostKeysAtOnce = 1000;

// Silences. Nobody types the key after Enter within the first. A paste may pause for the second,
// and one that is known to be unfinished for the third, as over a slow link.
constexpr auto kKeyGap = 25ms;
constexpr auto kPasteGap = 100ms;
constexpr auto kStall = 3000ms;

std::string with_line_feeds(std::string_view bytes) {
  std::string text;
  for (std::size_t at = 0; at < bytes.size(); ++at) {
    if (bytes.substr(at, 2) != "\r\n") text += bytes[at] == '\r' ? '\n' : bytes[at];
  }
  return text;
}

bool is_command_key(char c) {
  return (static_cast<unsigned char>(c) < ' ' && c != '\t') || c == 0x7F;
}

// More than a line and the keys that end it, such as Enter and Ctrl-D.
bool is_too_much_to_type(std::string_view burst) {
  while (!burst.empty() && is_command_key(burst.back())) burst.remove_suffix(1);
  return burst.size() > kMostKeysAtOnce || burst.find_first_of("\r\n") != std::string_view::npos;
}

// How long to wait for more of it. A plain key is shown at once.
std::chrono::milliseconds gap_after(std::string_view burst) {
  for (std::size_t size = 1; size < kPasteBegins.size(); ++size) {
    if (burst.ends_with(kPasteBegins.substr(0, size))) return kStall;
  }
  if (is_too_much_to_type(burst) || valid_utf8_prefix(burst) < burst.size()) return kPasteGap;
  return burst.find_first_of("\r\n") == std::string_view::npos ? 0ms : kKeyGap;
}

// As select returns, for less than a second. Not every system's poll takes a terminal.
int wait_for_bytes(std::chrono::microseconds patience) {
  fd_set input;
  FD_ZERO(&input);
  FD_SET(STDIN_FILENO, &input);
  timeval timeout = {0, static_cast<suseconds_t>(patience.count())};
  return ::select(STDIN_FILENO + 1, &input, nullptr, nullptr, &timeout);
}

// Where `marker` is, given that it does not lie within the first `searched` bytes.
std::size_t find_marker(std::string_view bytes, std::string_view marker, std::size_t searched) {
  return bytes.find(marker, searched - std::min(searched, marker.size()));
}

}  // namespace

Keyboard::Keyboard() : thread_([this] { listen(); }) {}

Keyboard::~Keyboard() {
  ended_ = true;
  thread_.join();
}

void Keyboard::listen() {
  while (!ended_) {
    if (!unsorted_.empty() || read_within(kStall)) take_burst();
  }
  inputs_.push({});
}

bool Keyboard::read_within(std::chrono::milliseconds patience) {
  constexpr auto kNap = 50ms;  // between looks at ended_
  const auto deadline = Clock::now() + patience;
  while (!ended_) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    const int ready = wait_for_bytes(std::clamp(left, 0ms, kNap));
    if (ready == 0 && left <= kNap) break;
    if (ready == 0 || (ready < 0 && errno == EINTR)) continue;
    std::array<char, 4096> block{};
    const ssize_t count = ::read(STDIN_FILENO, block.data(), block.size());
    if (count > 0) {
      unsorted_.append(block.data(), count);
      return true;
    }
    if (count == 0 || (errno != EINTR && errno != EAGAIN)) ended_ = true;
  }
  return false;
}

// Up to the next pause or bracket.
void Keyboard::take_burst() {
  for (std::size_t searched = 0;;) {
    const std::size_t begins = find_marker(unsorted_, kPasteBegins, searched);
    // A paste that stalled for too long has only its closing bracket left.
    if (find_marker(unsorted_, kPasteEnds, searched) < begins) return take_bracketed();
    if (begins != std::string::npos) {
      sort_out(std::string_view(unsorted_).substr(0, begins));
      unsorted_.erase(0, begins + kPasteBegins.size());
      return take_bracketed();
    }
    searched = unsorted_.size();
    if (!read_within(gap_after(unsorted_))) break;
  }
  sort_out(unsorted_);
  unsorted_.clear();
}

void Keyboard::take_bracketed() {
  std::size_t ends = unsorted_.find(kPasteEnds);
  for (std::size_t searched = unsorted_.size(); ends == std::string::npos && read_within(kStall);
       searched = unsorted_.size()) {
    ends = find_marker(unsorted_, kPasteEnds, searched);
  }
  ends = std::min(ends, unsorted_.size());
  deliver(Input::Kind::kPaste, with_line_feeds(std::string_view(unsorted_).substr(0, ends)));
  unsorted_.erase(0, ends + kPasteEnds.size());
  // An Enter right behind the bracket is a key, whatever follows it.
  const std::size_t enter = std::min(unsorted_.find_first_not_of("\r\n"), unsorted_.size());
  deliver(Input::Kind::kKeys, with_line_feeds(std::string_view(unsorted_).substr(0, enter)));
  unsorted_.erase(0, enter);
}

// Without brackets, a paste's last line end cannot be told from Enter, so it is taken for that.
// Likewise for quotes that may close a message, or that enclose all of it.
void Keyboard::sort_out(std::string_view burst) {
  constexpr std::string_view kQuotes = R"(""")";
  const std::string text = with_line_feeds(burst);
  if (!is_too_much_to_type(text) && valid_utf8_prefix(text) == text.size()) {
    return deliver(Input::Kind::kKeys, text);
  }
  std::string_view paste = text;
  while (paste.back() != '\n' && is_command_key(paste.back())) paste.remove_suffix(1);
  if (paste.ends_with('\n')) paste.remove_suffix(1);
  const bool closes = paste.ends_with(kQuotes);
  if (closes) paste.remove_suffix(kQuotes.size());
  const std::string_view last_keys = std::string_view(text).substr(paste.size());
  if (closes && paste.rfind(kQuotes) == 0) {
    deliver(Input::Kind::kKeys, kQuotes);
    paste.remove_prefix(kQuotes.size());
  }
  deliver(Input::Kind::kPaste, paste);
  deliver(Input::Kind::kKeys, last_keys);
}

void Keyboard::deliver(Input::Kind kind, std::string_view bytes) {
  if (!bytes.empty()) inputs_.push({kind, std::string(bytes)});
}

}  // namespace pd::cli
