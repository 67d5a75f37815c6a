#pragma once

#include <string>
#include <vector>

#include "engine/options.h"
#include "support/support.h"

namespace pd::test {

// ChatML, with Qwen's calls. It shows `reasoning_content`, and `enable_thinking: false` closes a
// thought.
extern const char* const kChatMl;

// A folder with a model that answers every prompt with its script and then <|im_end|>.
//
// Ids below 256 are bytes. Then come <|im_start|> and <|im_end|>, which are special; <tool_call>,
// </tool_call>, <tool_response> and <table>; <think> and </think> if it `thinks`; and the script's
// other pieces. Those are at least two bytes long, come once each, and are never read from a text.
class ScriptedModel {
 public:
  explicit ScriptedModel(const std::vector<std::string>& script, bool thinks = true,
                         const std::string& chat_template = kChatMl);

  EngineOptions options() const;
  Token id(const std::string& piece) const;
  const TempDir& folder() const { return folder_; }

 private:
  TempDir folder_;
  std::vector<std::string> pieces_;  // from id 256 on
};

}  // namespace pd::test
