#pragma once

#include <memory>
#include <optional>
#include <string>

namespace pd::cli {

// Reads lines from standard input: with editing and history on a terminal, plainly otherwise.
// It holds the terminal for as long as it lives, so that nothing typed or pasted ahead is lost.
class LineEditor {
 public:
  // What came before Enter, which with a paste may be many lines.
  struct Line {
    std::string text;
    bool starts_pasted = false;
    bool ends_pasted = false;
  };

  LineEditor();
  ~LineEditor();

  bool interactive() const { return terminal_ != nullptr; }

  // Nothing at the end of input, or on a terminal once Interrupts::seen. The prompt shows whether
  // the line `continues` a message.
  std::optional<Line> read(bool continues);

 private:
  class Terminal;
  std::unique_ptr<Terminal> terminal_;
};

}  // namespace pd::cli
