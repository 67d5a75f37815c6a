#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

#include "cli/arguments.h"
#include "cli/console.h"
#include "cli/split_report.h"
#include "conversation/responder.h"

namespace pd::cli {

// A conversation at the terminal. Whatever throws leaves it as it was.
class Conversation {
 public:
  // Both must outlive it. With `may_forget`, turns that overflow the context are left out, with a
  // warning, and are otherwise an error.
  Conversation(const Arguments& arguments, Console& console, bool may_forget);

  void answer(const std::string& text);
  void answer_again();
  void undo();  // the last message and its answer
  void reset();

  void set_system(const std::string& text);  // "" for none
  void set_options(const GenerateOptions& options);
  const GenerateOptions& options() const { return options_; }
  std::string settings();

  // Refuses a path that holds anything but a saved conversation.
  void save(const std::filesystem::path& path) const;
  void load(const std::filesystem::path& path);

  const OrderedJson& replies() const { return replies_; }  // with --json

 private:
  void answer_last(std::vector<Turn> turns);
  Prompt prompt_for(const std::vector<Turn>& turns, std::size_t& first) const;

  const Arguments& arguments_;
  Console& console_;
  bool may_forget_;
  Clock::time_point start_ = Clock::now();
  Responder responder_;
  SplitReport split_report_;
  double load_ms_ = 0;
  GenerateOptions options_;
  std::optional<std::string> system_;
  std::vector<Turn> turns_;     // each message, then its answer
  std::size_t first_turn_ = 0;  // that the model still sees
  OrderedJson replies_ = OrderedJson::array();
};

}  // namespace pd::cli
