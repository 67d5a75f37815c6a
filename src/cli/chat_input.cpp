#include "cli/chat_input.h"

#include "cli/interrupts.h"

namespace pd::cli {
namespace {

constexpr std::string_view kTripleQuote = R"(""")";

// Quotes on a line of their own add no line to the message.
std::optional<ChatInput> read_quoted(LineEditor& editor, LineEditor::Line line) {
  line.text.erase(0, kTripleQuote.size());
  std::string text = line.text;
  while (line.ends_pasted || !line.text.ends_with(kTripleQuote)) {
    std::optional<LineEditor::Line> more = editor.read(true);
    if (!more) return std::nullopt;
    line = std::move(*more);
    text += '\n' + line.text;
  }
  text.resize(text.size() - kTripleQuote.size());
  if (text.ends_with('\n')) text.pop_back();
  if (text.starts_with('\n')) text.erase(0, 1);
  return ChatInput{std::move(text), true};
}

std::optional<ChatInput> read_lines(LineEditor& editor) {
  std::optional<LineEditor::Line> line = editor.read(false);
  if (!line) return std::nullopt;
  if (editor.interactive() && !line->starts_pasted && line->text.starts_with(kTripleQuote)) {
    return read_quoted(editor, std::move(*line));
  }
  ChatInput input = {line->text, line->starts_pasted};
  while (!line->ends_pasted && line->text.ends_with('\\')) {
    line = editor.read(true);
    if (!line) break;
    input.text.back() = '\n';
    input.text += line->text;
  }
  return input;
}

}  // namespace

std::optional<ChatInput> read_chat_input(LineEditor& editor) {
  if (!editor.interactive()) return read_lines(editor);
  const Interrupts interrupts;
  std::optional<ChatInput> input = read_lines(editor);
  return Interrupts::seen() ? ChatInput{} : input;
}

}  // namespace pd::cli
