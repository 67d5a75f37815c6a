#pragma once

#include <map>
#include <set>

#include "scheduler/request.h"

namespace pd {

// Turns a request's biases, penalties and guide into the edits that a runner applies. For one
// thread at a time. Its functions throw what the guide throws.
class LogitEditor {
 public:
  explicit LogitEditor(const Request& request);

  // Whether the edits depend on the answer so far. If so, each step must wait for the token before.
  bool follows_answer() const {
    return guide_ || presence_penalty_ != 0 || frequency_penalty_ != 0;
  }

  void accept(Token token);  // the answer's next
  LogitEdits edits();        // for the token after that
  std::vector<Token> forced() const { return guide_ ? guide_->forced() : std::vector<Token>(); }
  LogitEditor fork() const;  // which goes its own way

 private:
  float presence_penalty_;
  float frequency_penalty_;
  std::shared_ptr<TokenGuide> guide_;
  std::map<Token, float> amounts_;
  std::set<Token> seen_;
};

}  // namespace pd
