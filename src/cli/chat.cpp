#include <unistd.h>

#include <nlohmann/json.hpp>

#include "api/access.h"
#include "base/error.h"
#include "base/files.h"
#include "cli/chat_input.h"
#include "cli/commands.h"
#include "cli/interrupts.h"
#include "cli/prompt.h"
#include "cli/report.h"
#include "cli/split_report.h"

namespace pd::cli {
namespace {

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
    split_report_.add(reply, LlmAccess::engine(llm_), console_);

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
  SplitReport split_report_;
  double load_ms_ = 0;
  std::vector<Message> messages_;
  OrderedJson turns_ = OrderedJson::array();
};

}  // namespace

int chat_command(const Arguments& arguments, Console& console) {
  LineEditor editor;  // first, to keep what is pasted while the model loads
  Conversation conversation(arguments, console);
  if (editor.interactive()) {
    console.info("Ctrl-C stops an answer, /reset starts over, and /exit or Ctrl-D leaves.");
  }
  for (auto input = read_chat_input(editor); input && !input->is_command("/exit");
       input = read_chat_input(editor)) {
    try {
      if (input->is_command("/reset")) {
        conversation.reset();
      } else if (!input->text.empty()) {
        conversation.answer(input->text);
      }
    } catch (const Error& error) {
      if (!editor.interactive() || !::isatty(STDERR_FILENO)) throw;  // nobody would see it
      console.error(error.what());
    }
  }
  if (arguments.json) print_json({{"turns", conversation.turns()}}, console);
  return 0;
}

}  // namespace pd::cli
