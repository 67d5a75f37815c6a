#include <nlohmann/json.hpp>

#include "api/access.h"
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
      : arguments_(arguments), console_(console), llm_(LlmAccess::load(arguments.engine)) {
    reset();
    // A missing tokenizer or template should show before anything is typed.
    count_tokens(with_turn("Hello"));
    load_ms_ = milliseconds(Clock::now() - start_);
  }

  void reset() { messages_ = opening_messages(arguments_.prompt); }
  const OrderedJson& turns() const { return turns_; }

  // If this throws, the conversation is as it was.
  void answer(const std::string& text) {
    std::vector<Message> messages = with_turn(decode_text(text, "the message"));
    if (const std::size_t tokens = count_tokens(messages); tokens > llm_.context()) {
      fail(
          "the conversation would have {} tokens and the context holds {}; type /reset or a "
          "shorter message",
          tokens, llm_.context());
    }

    const Interrupts interrupts;
    GenerateOptions options = arguments_.generate;
    options.cancelled = Interrupts::seen;
    if (!arguments_.json) options.on_text = [&](std::string_view piece) { console_.print(piece); };
    const Reply reply = llm_.chat(messages, options);
    console_.end_line();
    report_reply(reply, options, llm_.context(), console_);

    if (arguments_.json) turns_.push_back(answer_json(reply, load_ms_));
    if (reply.output_ids.empty()) return;  // stopped while the message was being read
    messages.push_back({"assistant", reply.text});
    messages_ = std::move(messages);
  }

 private:
  std::vector<Message> with_turn(std::string text) const {
    std::vector<Message> messages = messages_;
    messages.push_back({"user", std::move(text)});
    return messages;
  }

  std::size_t count_tokens(const std::vector<Message>& messages) {
    return encode_chat(messages, LlmAccess::engine(llm_).text()).size();
  }

  const Arguments& arguments_;
  Console& console_;
  Clock::time_point start_ = Clock::now();
  Llm llm_;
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
