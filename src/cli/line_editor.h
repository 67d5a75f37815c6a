#pragma once

#include <memory>
#include <optional>
#include <string>

namespace pd::cli {

// Reads lines from standard input: with editing and history on a terminal, plainly otherwise.
class LineEditor {
 public:
  LineEditor();
  ~LineEditor();

  bool interactive() const { return terminal_ != nullptr; }

  // The next line without its end, or nothing at the end of input. A signal gives an empty line.
  std::optional<std::string> read();

 private:
  struct Terminal;
  std::unique_ptr<Terminal> terminal_;
};

}  // namespace pd::cli
