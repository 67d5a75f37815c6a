#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "cli/commands.h"
#include "cli/interrupts.h"
#include "cli/line_editor.h"
#include "cli/prompt.h"
#include "cli/report.h"

namespace pd::cli {
namespace {

// A line that ends in a backslash goes on. Ctrl-C at a terminal drops the message.
std::optional<std::string> read_message(LineEditor& editor) {
  std::optional<Interrupts> interrupts;
  if (editor.interactive()) interrupts.emplace();
  std::optional<std::string> message = editor.read();
  while (message && message->ends_with('\\')) {
    const std::optional<std::string> more = editor.read();
    if (!more) break;
    message->back() = '\n';
    *message += *more;
  }
  return interrupts && Interrupts::seen() ? "" : message;
}

class Conversation {
 public:
  Conversation(const Arguments& arguments, Console& console)
      : arguments_(arguments), console_(console), engine_(arguments.engine) {
    // A missing tokenizer or template should show before anything is typed.
    encode_chat(arguments.prompt.system, {{"user", "Hello"}}, engine_.text());
    load_ms_ = milliseconds(Clock::now() - start_);
  }

  void reset() { messages_.clear(); }
  const OrderedJson& turns() const { return turns_; }

  // If this throws, the conversation is as it was.
  void answer(const std::string& text) {
    std::vector<Message> messages = messages_;
    messages.push_back({"user", decode_text(text, "the message")});
    Request request = make_request(engine_, arguments_,
                                   encode_chat(arguments_.prompt.system, messages, engine_.text()));
    request.keep_kv = true;
    if (std::ssize(request.prompt) > engine_.context()) {
      fail(
          "the conversation would have {} tokens and the context holds {}; type /reset or a "
          "shorter message",
          request.prompt.size(), engine_.context());
    }

    const Interrupts interrupts;
    TextOptions options = {.tokenizer = &engine_.text().tokenizer(),
                           .stops = arguments_.answer.stops,
                           .interrupted = Interrupts::seen};
    if (!arguments_.json) options.on_text = [&](std::string_view piece) { console_.print(piece); };
    const Answer answer = engine_.start(request)->wait(options);
    console_.end_line();
    report_answer(answer, request, engine_, console_);

    if (arguments_.json) turns_.push_back(answer_json(answer, request, engine_, load_ms_));
    if (answer.tokens.empty()) return;  // stopped while the message was being read
    messages.push_back({"assistant", answer.text});
    messages_ = std::move(messages);
  }

 private:
  const Arguments& arguments_;
  Console& console_;
  Clock::time_point start_ = Clock::now();
  Engine engine_;
  double load_ms_ = 0;
  std::vector<Message> messages_;
  OrderedJson turns_ = OrderedJson::array();
};

}  // namespace

int chat_command(const Arguments& arguments, Console& console) {
  Conversation conversation(arguments, console);
  LineEditor editor;
  if (editor.interactive()) {
    console.info("Ctrl-C stops an answer, /reset starts over, and /exit or Ctrl-D leaves.");
  }
  for (auto message = read_message(editor); message && message != "/exit";
       message = read_message(editor)) {
    try {
      if (message == "/reset") {
        conversation.reset();
      } else if (!message->empty()) {
        conversation.answer(*message);
      }
    } catch (const Error& error) {
      if (!editor.interactive()) throw;
      console.error(error.what());
    }
  }
  if (arguments.json) print_json({{"turns", conversation.turns()}}, console);
  return 0;
}

}  // namespace pd::cli
