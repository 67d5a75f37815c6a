#include "cli/conversation.h"

#include "base/error.h"
#include "base/files.h"
#include "cli/interrupts.h"
#include "cli/prompt.h"
#include "cli/report.h"

namespace pd::cli {
namespace {

constexpr const char* kSavedFormat = "pd-engine conversation";
constexpr int kSavedVersion = 1;

Json read_saved(const std::filesystem::path& path) {
  Json saved = read_json_object(path);
  if (saved["format"] != kSavedFormat || !saved["messages"].is_array())
    fail("{} is not a saved conversation; choose another file", path.string());
  if (saved["version"] != kSavedVersion)
    fail("{} was saved by a later release; upgrade, or choose another file", path.string());
  return saved;
}

}  // namespace

Conversation::Conversation(const Arguments& arguments, Console& console, bool may_forget)
    : arguments_(arguments),
      console_(console),
      may_forget_(may_forget),
      responder_(arguments.engine),
      options_(arguments.generate),
      system_(arguments.prompt.system) {
  // A missing tokenizer or template should show before anything is typed.
  Chat chat = opening_chat(arguments.prompt);
  chat.turns.push_back({"user", "Hello"});
  responder_.prompter().encode_chat(responder_.prompter().render(chat));
  load_ms_ = milliseconds(Clock::now() - start_);
}

void Conversation::answer(const std::string& text) {
  std::vector<Turn> turns = turns_;
  turns.push_back({"user", decode_text(text, "the message")});
  answer_last(std::move(turns));
}

void Conversation::answer_again() {
  if (turns_.empty()) fail("there is no answer to write again");
  answer_last({turns_.begin(), turns_.end() - 1});
}

void Conversation::answer_last(std::vector<Turn> turns) {
  std::size_t first = std::min(first_turn_, turns.size() - 1);
  Prompt prompt = prompt_for(turns, first);
  if (first > first_turn_) {
    console_.warn(
        fmt::format("the context is full, so the model no longer sees the first {} of {} messages",
                    first, turns.size()));
  }

  const Interrupts interrupts;
  GenerateOptions options = shown_on(console_, options_, arguments_.json);
  options.cancelled = Interrupts::seen;
  const Reply reply = responder_.reply(std::move(prompt), options);
  console_.end_line();
  report_reply(reply, options, responder_.context().tokens(), console_);
  split_report_.add(reply, responder_.engine(), console_);

  if (arguments_.json) replies_.push_back(answer_json(reply, load_ms_));
  if (reply.output_ids.empty()) return;  // stopped while the message was being read
  turns.push_back({"assistant", reply.text});
  turns_ = std::move(turns);
  first_turn_ = first;
}

// Half goes at a time, so that the turns after this one find their start in the cache.
Prompt Conversation::prompt_for(const std::vector<Turn>& turns, std::size_t& first) const {
  while (true) {
    Chat chat = opening_chat({.system = system_});
    chat.turns.insert(chat.turns.end(), turns.begin() + static_cast<int>(first), turns.end());
    try {
      return responder_.prompt(chat);
    } catch (const PromptTooLong& error) {
      const std::size_t exchanges = (turns.size() - first) / 2;
      if (!may_forget_ || exchanges == 0) {
        fail(
            "the conversation would have {} tokens and the context holds {}; type {}a shorter "
            "message",
            error.tokens, responder_.context().tokens(), exchanges > 0 ? "/reset or " : "");
      }
      first += 2 * ((exchanges + 1) / 2);
    }
  }
}

void Conversation::undo() {
  if (turns_.empty()) fail("there is nothing to take back");
  turns_.resize(turns_.size() - 2);
  if (first_turn_ >= turns_.size()) first_turn_ = 0;
}

void Conversation::reset() {
  turns_.clear();
  first_turn_ = 0;
}

void Conversation::set_system(const std::string& text) {
  system_ = text.empty() ? std::nullopt : std::optional(decode_text(text, "the system message"));
}

void Conversation::set_options(const GenerateOptions& options) {
  check_sampling(sampling_of(options, {}));
  if (options.max_tokens.value_or(1) < 1) fail("max-tokens must be 1 or more");
  options_ = options;
}

std::string Conversation::settings() {
  const Sampling sampling = responder_.sampling(options_);
  return fmt::format(
      "{} ({})\nsystem {}\ntemperature {}, top-k {}, top-p {}, min-p {}, repeat-penalty {}, seed "
      "{}, "
      "max-tokens {}",
      arguments_.engine.model, responder_.engine().summary(), system_.value_or("(none)"),
      sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, sampling.repeat_penalty,
      options_.seed ? std::to_string(*options_.seed) : "random",
      options_.max_tokens ? std::to_string(*options_.max_tokens) : "unlimited");
}

void Conversation::save(const std::filesystem::path& path) const {
  if (std::error_code ignored; std::filesystem::exists(path, ignored)) {
    if (!std::filesystem::is_regular_file(path, ignored))
      fail("{} is not a file; choose another name", path.string());
    read_saved(path);
  }
  OrderedJson messages = OrderedJson::array();
  if (system_) messages.push_back({{"role", "system"}, {"content", *system_}});
  for (const Turn& turn : turns_)
    messages.push_back({{"role", turn.role}, {"content", turn.content}});
  const OrderedJson saved = {
      {"format", kSavedFormat}, {"version", kSavedVersion}, {"messages", messages}};
  write_file(path, saved.dump(2) + "\n");
}

void Conversation::load(const std::filesystem::path& path) {
  std::optional<std::string> system;
  std::vector<Turn> turns;
  Json saved = read_saved(path);
  for (Json& message : saved["messages"]) {
    const char* role = turns.size() % 2 == 0 ? "user" : "assistant";
    const bool is_text = message.is_object() && message["content"].is_string();
    if (is_text && message["role"] == "system" && !system && turns.empty()) {
      system = message["content"].get<std::string>();
    } else if (is_text && message["role"] == role) {
      turns.push_back({role, message["content"].get<std::string>()});
    } else {
      fail("{} needs a text with the role {} after its first {}", path.string(), role,
           turns.size());
    }
  }
  if (turns.size() % 2 != 0) fail("{} ends with a message that has no answer", path.string());
  reset();
  system_ = std::move(system);
  turns_ = std::move(turns);
}

}  // namespace pd::cli
