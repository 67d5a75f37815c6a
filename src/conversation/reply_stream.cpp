#include "conversation/reply_stream.h"

#include <algorithm>
#include <utility>

namespace pd {

ReplyStream::ReplyStream(std::unique_ptr<Generation> generation, ReplyRules rules)
    : generation_(std::move(generation)), rules_(std::move(rules)) {
  if (rules_.format) parser_.emplace(*rules_.format);
}

std::vector<ReplyEvent> ReplyStream::poll(std::chrono::microseconds patience) {
  std::optional<Answer> answer =
      generation_->poll([this](const OutputToken& token) { return take(token); }, patience);
  if (answer) {
    ReplyEnd end = conclude(std::move(*answer));
    events_.emplace_back(std::move(end));
  }
  return std::exchange(events_, {});
}

// Returns whether the answer goes on.
bool ReplyStream::take(const OutputToken& token) {
  if (token.in_prompt) events_.emplace_back(token);
  if (token.in_prompt || rules_.ends_with_prompt) return true;

  const bool was_thinking = parser_ && parser_->thinking();
  const auto hidden = rules_.hidden.find(token.id);
  if (hidden != rules_.hidden.end() && !was_thinking) show(rules_.stops.push(hidden->second, true));
  if (rules_.stops.stopped()) return false;
  if (std::ranges::count(rules_.end_tokens, token.id) > 0) return true;

  events_.emplace_back(token);
  if (rules_.detokenizer) read(rules_.detokenizer->push(token.id));
  if (was_thinking || (parser_ && parser_->thinking())) ++reasoning_tokens_;
  return !rules_.stops.stopped();
}

void ReplyStream::read(const std::string& text) {
  if (!parser_) return pass({ReplyDelta::Kind::kContent, text});
  for (ReplyDelta& delta : parser_->push(text)) pass(std::move(delta));
}

void ReplyStream::pass(ReplyDelta delta) {
  if (rules_.stops.stopped()) return;
  if (rules_.to_check) {
    if (delta.kind == ReplyDelta::Kind::kContent) content_ += delta.text;
    if (delta.kind == ReplyDelta::Kind::kCallName) calls_.emplace_back(delta.text, "");
    if (delta.kind == ReplyDelta::Kind::kCallArguments) calls_.back().second += delta.text;
  }
  if (delta.kind == ReplyDelta::Kind::kContent) return show(rules_.stops.push(delta.text));
  show(rules_.stops.finish());
  events_.emplace_back(std::move(delta));
}

void ReplyStream::show(std::string content) {
  if (!content.empty())
    events_.emplace_back(ReplyDelta{ReplyDelta::Kind::kContent, std::move(content)});
}

void ReplyStream::check() const {
  try {
    if (calls_.empty()) rules_.to_check->check(content_);
    for (const auto& [tool, arguments] : calls_) rules_.to_check->check(arguments, tool);
  } catch (const Error& error) {
    throw SchemaBreach(error.what());
  }
}

ReplyEnd ReplyStream::conclude(Answer answer) {
  if (rules_.detokenizer) read(rules_.detokenizer->finish());
  if (parser_) {
    for (ReplyDelta& delta : parser_->finish(answer.outcome.finish == Finish::kStop))
      pass(std::move(delta));
  }
  show(rules_.stops.finish());

  Finish& finish = answer.outcome.finish;
  if (rules_.stops.stopped()) finish = Finish::kStop;
  if (rules_.ends_with_prompt && !answer.tokens.empty()) {
    answer.tokens.clear();
    finish = Finish::kLength;
  }
  if (finish == Finish::kStop && rules_.to_check) check();
  const bool calls_tools = finish == Finish::kStop && parser_ && parser_->calls_complete();
  return {std::move(answer), calls_tools, reasoning_tokens_, rules_.stops.stop()};
}

}  // namespace pd
