#include "scheduler/steering.h"

#include <map>

namespace pd {

bool edits_follow_answer(const Request& request) {
  return request.guide || request.presence_penalty != 0 || request.frequency_penalty != 0;
}

LogitEdits edits_for(const Request& request, std::span<const Token> answer) {
  std::map<Token, float> amounts;
  if (request.presence_penalty != 0 || request.frequency_penalty != 0) {
    for (const Token token : answer) {
      amounts.try_emplace(token, -request.presence_penalty).first->second -=
          request.frequency_penalty;
    }
  }
  for (const auto [id, amount] : request.biases) amounts[id] += amount;

  LogitEdits edits;
  for (const auto [id, amount] : amounts) edits.biases.push_back({id, amount});
  if (request.guide) {
    if (!answer.empty()) request.guide->accept(answer.back());
    edits.allowed = request.guide->allowed();
  }
  return edits;
}

}  // namespace pd
