#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <sstream>
#include <variant>

#include "base/error.h"
#include "cli/chat_input.h"
#include "cli/commands.h"
#include "cli/conversation.h"
#include "cli/report.h"
#include "cli/suggest.h"

namespace pd::cli {
namespace {

struct ChatSession {
  Conversation& conversation;
  Console& console;
  bool has_ended = false;

  void tell(const std::string& text) const {
    std::istringstream lines(text);
    for (std::string line; std::getline(lines, line);) console.info(line);
  }
};

// The first word, and the rest without the spaces around it.
std::pair<std::string, std::string> split_word(const std::string& text) {
  const std::size_t end = std::min(text.find_first_of(" \n"), text.size());
  std::string rest = text.substr(std::min(text.find_first_not_of(" \n", end), text.size()));
  return {text.substr(0, end), rest.erase(rest.find_last_not_of(' ') + 1)};
}

template <class Number>
void read_number(const std::string& text, std::optional<Number>& out) {
  std::istringstream stream(text);
  if (!(stream >> out.emplace()) || !stream.eof()) fail("{:?} is not a number of that kind", text);
}

void set(ChatSession& session, const std::string& words) {
  auto [name, value] = split_word(words);
  if (name == "parameter") std::tie(name, value) = split_word(value);  // as ollama has it
  std::ranges::replace(name, '_', '-');
  if (name == "system") return session.conversation.set_system(value);
  GenerateOptions options = session.conversation.options();
  const std::map<std::string, std::variant<std::optional<float>*, std::optional<int>*,
                                           std::optional<std::uint64_t>*>>
      fields = {{"temperature", &options.temperature},
                {"top-k", &options.top_k},
                {"top-p", &options.top_p},
                {"min-p", &options.min_p},
                {"repeat-penalty", &options.repeat_penalty},
                {"seed", &options.seed},
                {"max-tokens", &options.max_tokens}};
  if (!fields.contains(name))
    fail("/set takes system, {}, and then a value", fmt::join(std::views::keys(fields), ", "));
  std::visit([&text = value](auto* field) { read_number(text, *field); }, fields.at(name));
  session.conversation.set_options(options);
}

std::filesystem::path file_named(const std::string& name) {
  if (name.empty() || name == "-") fail("name a file, as in /save chat.json");
  return name.starts_with("~/") ? environment("HOME") + name.substr(1) : name;
}

void help(ChatSession& session, const std::string& /*words*/);

struct ChatCommand {
  std::vector<std::string> names;
  std::string_view argument;
  const char* about;
  void (*run)(ChatSession&, const std::string& argument);
};

const std::vector<ChatCommand>& chat_commands() {
  using Text = const std::string&;
  static const std::vector<ChatCommand> all = {
      {{"/help", "/?"}, "", "show these commands", help},
      {{"/retry"},
       "",
       "write the last answer again",
       [](ChatSession& s, Text) { s.conversation.answer_again(); }},
      {{"/undo"},
       "",
       "take back the last message and its answer",
       [](ChatSession& s, Text) { s.conversation.undo(); }},
      {{"/reset", "/clear"},
       "",
       "start over",
       [](ChatSession& s, Text) { s.conversation.reset(); }},
      {{"/system"},
       "TEXT",
       "set the system message, or with no text remove it",
       [](ChatSession& s, Text text) { s.conversation.set_system(text); }},
      {{"/set"}, "NAME VALUE", "change a setting, as in /set temperature 0.2", set},
      {{"/show"},
       "",
       "show the model and the settings",
       [](ChatSession& s, Text) { s.tell(s.conversation.settings()); }},
      {{"/save"},
       "FILE",
       "write the conversation to a file",
       [](ChatSession& s, Text name) { s.conversation.save(file_named(name)); }},
      {{"/load"},
       "FILE",
       "go on from a saved conversation",
       [](ChatSession& s, Text name) { s.conversation.load(file_named(name)); }},
      {{"/exit", "/bye", "/quit"}, "", "leave", [](ChatSession& s, Text) { s.has_ended = true; }}};
  return all;
}

void help(ChatSession& session, const std::string& /*words*/) {
  for (const ChatCommand& command : chat_commands()) {
    const std::string usage =
        fmt::format("{} {}", fmt::join(command.names, ", "), command.argument);
    session.console.info(fmt::format("{:20} {}", usage, command.about));
  }
  session.console.info(
      R"(Put """ before and after a message of several lines, or one that starts with /.)");
}

// Returns false if the text is a message. A pipe may hold anyone's text, so there an unknown
// command is a message too, and none may name a file.
bool run_chat_command(ChatSession& session, const std::string& text, bool interactive) {
  const auto [name, argument] = split_word(text);
  // A path is no command, and some models take these two words as switches.
  if (name.rfind('/') != 0 || name == "/think" || name == "/no_think") return false;
  std::vector<std::string> known;
  for (const ChatCommand& command : chat_commands()) {
    std::ranges::copy(command.names, std::back_inserter(known));
    if (std::ranges::count(command.names, name) == 0) continue;
    if (!argument.empty() && command.argument.empty()) {
      if (!interactive) return false;
      fail("{} takes nothing after it", name);
    }
    if (!interactive && command.argument == "FILE") fail("{} works only at a terminal", name);
    command.run(session, argument);
    return true;
  }
  if (!interactive) return false;
  fail("{} is not a command, and was not sent; {}", name,
       did_you_mean(name, known).value_or("see /help"));
}

}  // namespace

int chat_command(const Arguments& arguments, Console& console) {
  LineEditor editor;  // first, to keep what is pasted while the model loads
  const bool is_watched = editor.interactive() && ::isatty(STDERR_FILENO);
  Conversation conversation(arguments, console, is_watched);
  ChatSession session = {conversation, console};
  if (editor.interactive())
    console.info("Ctrl-C stops an answer, /help shows the commands, and /exit or Ctrl-D leaves.");
  while (!session.has_ended) {
    const std::optional<ChatInput> input = read_chat_input(editor);
    if (!input) break;
    try {
      if (!input->literal && run_chat_command(session, input->text, editor.interactive())) continue;
      if (!input->text.empty()) conversation.answer(input->text);
    } catch (const Error& error) {
      if (!is_watched) throw;
      console.error(error.what());
    }
  }
  if (arguments.json) print_json({{"turns", conversation.replies()}}, console);
  return 0;
}

}  // namespace pd::cli
