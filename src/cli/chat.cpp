#include <unistd.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "cli/chat_input.h"
#include "cli/commands.h"
#include "cli/interrupts.h"
#include "cli/prompt.h"
#include "cli/report.h"
#include "cli/split_report.h"
#include "conversation/responder.h"

namespace pd::cli {
namespace {

class Conversation {
 public:
  Conversation(const Arguments& arguments, Console& console)
      : arguments_(arguments), console_(console), responder_(arguments.engine) {
    reset();
    // A missing tokenizer or template should show before anything is typed.
    responder_.prompter().encode_chat(responder_.prompter().render(with_turn("Hello")));
    load_ms_ = milliseconds(Clock::now() - start_);
  }

  void reset() { chat_ = opening_chat(arguments_.prompt); }
  const OrderedJson& turns() const { return turns_; }

  // If this throws, the conversation is as it was.
  void answer(const std::string& text) {
    Chat chat = with_turn(decode_text(text, "the message"));
    Prompt prompt = prompt_for(chat);

    const Interrupts interrupts;
    GenerateOptions options = arguments_.generate;
    options.cancelled = Interrupts::seen;
    if (!arguments_.json) options.on_text = [&](std::string_view piece) { console_.print(piece); };
    const Reply reply = responder_.reply(std::move(prompt), options);
    console_.end_line();
    report_reply(reply, options, responder_.context().tokens(), console_);
    split_report_.add(reply, responder_.engine(), console_);

    if (arguments_.json) turns_.push_back(answer_json(reply, load_ms_));
    if (reply.output_ids.empty()) return;  // stopped while the message was being read
    chat.turns.push_back({"assistant", reply.text});
    chat_ = std::move(chat);
  }

 private:
  Chat with_turn(std::string text) const {
    Chat chat = chat_;
    chat.turns.push_back({"user", std::move(text)});
    return chat;
  }

  Prompt prompt_for(const Chat& chat) const {
    try {
      return responder_.prompt(chat);
    } catch (const PromptTooLong& error) {
      fail(
          "the conversation would have {} tokens and the context holds {}; type /reset or a "
          "shorter message",
          error.tokens, responder_.context().tokens());
    }
  }

  const Arguments& arguments_;
  Console& console_;
  Clock::time_point start_ = Clock::now();
  Responder responder_;
  SplitReport split_report_;
  double load_ms_ = 0;
  Chat chat_;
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
