#include "conversation/embedder.h"

#include <deque>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace pd {
namespace {

const Pooling& pooling_of(const Engine& engine) {
  const std::optional<Pooling>& pooling = engine.config().pooling;
  if (!pooling) {
    fail(
        "the model's files name no pooling, so it gives no embeddings; serve an embedding model, "
        "such as Qwen/Qwen3-Embedding-0.6B");
  }
  return *pooling;
}

struct PooledText {
  std::shared_ptr<Pooler> pooler;
  std::unique_ptr<Generation> generation;
};

}  // namespace

Embedder::Embedder(Responder& responder)
    : responder_(responder), pooling_(pooling_of(responder.engine())) {}

int Embedder::dimensions() const {
  const int all = static_cast<int>(pooling_.modes.size()) * responder_.engine().model().spec.hidden;
  return pooling_.dimensions > 0 ? std::min(pooling_.dimensions, all) : all;
}

std::vector<Token> Embedder::tokens(const std::string& text) const {
  if (!pooling_.as_message) return responder_.prompt(pooling_.prompt + text, true).ids;
  OrderedJson messages = OrderedJson::array();
  if (!pooling_.prompt.empty())
    messages.push_back({{"role", "system"}, {"content", pooling_.prompt}});
  messages.push_back({{"role", "user"}, {"content", text}});
  const Prompter& prompter = responder_.prompter();
  const MarkedText whole =
      prompter.render(OrderedJson{{"messages", messages}, {"add_generation_prompt", false}});
  Encoded encoded = prompter.encode_chat(whole, responder_.context().worth_counting(whole.size()));
  if (encoded.over_limit) responder_.context().check(std::nullopt);
  return std::move(encoded.ids);
}

void Embedder::check_length(std::size_t tokens) const {
  if (pooling_.max_tokens > 0) check_prompt_length(tokens, pooling_.max_tokens, "split it up");
  responder_.context().check(tokens);
}

void Embedder::embed(const std::vector<std::vector<Token>>& texts, int dimensions, const Take& take,
                     const std::function<void()>& watch) const {
  // Enough to fill a step, and few enough to leave others their place in the queue.
  constexpr std::size_t kAtOnce = 32;
  Engine& engine = responder_.engine();
  const auto start = [&](const std::vector<Token>& text) {
    const auto pooler = std::make_shared<Pooler>(pooling_, engine.model().spec.hidden);
    return PooledText{pooler,
                      engine.start({.prompt = text,
                                    .max_tokens = 1,
                                    .scores_prompt = pooling_.needs_every_position(),
                                    .on_logits = [pooler](auto state) { pooler->add(state); }})};
  };

  std::deque<PooledText> running;
  for (auto next = texts.begin(); next != texts.end() || !running.empty();) {
    try {
      for (; next != texts.end() && running.size() < kAtOnce; ++next)
        running.push_back(start(*next));
    } catch (const Busy&) {
      if (running.empty()) throw;
    }
    watch();
    if (const auto answer = running.front().generation->poll({}, std::chrono::milliseconds(50))) {
      take(running.front().pooler->result(dimensions), *answer);
      running.pop_front();
    }
  }
}

}  // namespace pd
