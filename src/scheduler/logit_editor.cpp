#include "scheduler/logit_editor.h"

namespace pd {

LogitEditor::LogitEditor(const Request& request)
    : presence_penalty_(request.presence_penalty),
      frequency_penalty_(request.frequency_penalty),
      guide_(request.guide) {
  for (const auto [id, amount] : request.biases) amounts_[id] += amount;
}

LogitEditor LogitEditor::fork() const {
  LogitEditor copy = *this;
  if (guide_) copy.guide_ = guide_->clone();
  return copy;
}

void LogitEditor::accept(Token token) {
  if (guide_) guide_->accept(token);
  if (presence_penalty_ == 0 && frequency_penalty_ == 0) return;
  amounts_[token] -= frequency_penalty_ + (seen_.insert(token).second ? presence_penalty_ : 0);
}

LogitEdits LogitEditor::edits() {
  LogitEdits edits;
  edits.biases.reserve(amounts_.size());
  for (const auto [id, amount] : amounts_) edits.biases.push_back({id, amount});
  if (guide_) edits.allowed = guide_->allowed();
  return edits;
}

}  // namespace pd
