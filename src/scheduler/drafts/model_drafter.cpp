#include "scheduler/drafts/model_drafter.h"

#include <algorithm>
#include <cmath>
#include <list>

#include "base/error.h"
#include "scheduler/prefix_cache.h"

namespace pd {
namespace {

constexpr std::size_t kMostIdle = 32;  // sequences kept for later steps and later turns

// Under the softmax at this temperature.
float chance_of(Token token, std::span<const float> logits, float temperature) {
  const float floor = logits[token] - 12 * temperature;
  float total = 0;
  for (const float logit : logits) {
    if (logit > floor) total += std::exp((logit - logits[token]) / temperature);
  }
  return 1 / total;
}

class ModelDrafter : public Drafter {
 public:
  ModelDrafter(std::unique_ptr<Worker> worker, const Model& model, const Model& target)
      : worker_(std::move(worker)),
        is_head_(model.join.has_value()),
        hidden_(model.spec.hidden),
        layers_{0, model.spec.layer_count()},
        vocab_(model.spec.vocab),
        target_vocab_(target.spec.vocab),
        cost_(0.03 + 1.0 * model.bytes_per_token() / target.bytes_per_token()) {}

  bool wants_hidden() const override { return is_head_; }
  double round_cost() const override { return cost_; }

  std::vector<Draft> propose(std::span<const DraftRequest> requests) override {
    std::vector<Draft> drafts(requests.size());
    worker_->borrow([&](Runner& runner) {
      try {
        draft(runner, requests, drafts);
      } catch (...) {
        while (!held_.empty()) drop_oldest(runner);
        throw;
      }
    });
    return drafts;
  }

 private:
  // A head's sequence begins where it first got a hidden state, and `tokens` has none of its
  // guesses.
  struct Held {
    SeqId seq = 0;
    std::string cache_salt;
    std::vector<Token> tokens;
  };
  struct Drafting {
    const DraftRequest* request = nullptr;
    Held* held = nullptr;
    Draft* draft = nullptr;
    Item item;
    Positions checkpoints;
    float chance = 1;  // that the whole draft is kept
  };

  void draft(Runner& runner, std::span<const DraftRequest> requests, std::span<Draft> drafts) {
    std::vector<Drafting> going;
    int room = runner.capacity().step_tokens;
    for (std::size_t i = 0; i < requests.size() && room > 0; ++i) {
      Held& held = hold(runner, requests[i]);
      if (std::optional<Item> item = catch_up(runner, requests[i], held, room)) {
        room -= item->size();
        going.push_back({&requests[i], &held, &drafts[i], std::move(*item)});
      }
    }
    while (held_.size() > requests.size() + kMostIdle) drop_oldest(runner);

    while (!going.empty()) {
      Step step = {layers_};
      for (const Drafting& one : going) step.items.push_back(one.item);
      runner.submit(std::move(step));
      std::vector<ItemResult> results = runner.collect();
      std::vector<Drafting> still;
      for (std::size_t i = 0; i < going.size(); ++i) {
        if (results[i].status == ItemResult::Status::kFailed) throw Error(results[i].error);
        if (!results[i].ok() && held_.size() > requests.size()) drop_oldest(runner);
        if (results[i].ok() && take(runner, going[i], results[i]))
          still.push_back(std::move(going[i]));
      }
      going = std::move(still);
    }
  }

  // The request's sequence, moved to the front. A new one starts with what another shares with it.
  Held& hold(Runner& runner, const DraftRequest& request) {
    if (const auto own = std::ranges::find(held_, request.seq, &Held::seq); own != held_.end()) {
      held_.splice(held_.begin(), held_, own);
      return *own;
    }
    Prefix best;
    for (const Held& other : held_) {
      if (is_head_ || other.cache_salt != request.cache_salt) continue;
      const int length = runner.resumable(other.seq, common_length(other.tokens, request.tokens));
      if (length > best.length) best = {other.seq, length};
    }
    runner.open(request.seq, best.length > 0 ? std::optional(best) : std::nullopt);
    const auto first = request.tokens.begin();
    return held_.emplace_front(Held{request.seq, request.cache_salt, {first, first + best.length}});
  }

  void drop_oldest(Runner& runner) {
    runner.close(held_.back().seq);
    held_.pop_back();
  }

  // Takes wrong guesses back, and gives what the sequence lacks. A long prompt takes several calls,
  // whose drafts are empty.
  std::optional<Item> catch_up(Runner& runner, const DraftRequest& request, Held& held,
                               int room) const {
    const std::span all(request.tokens);
    const int wanted = is_head_ ? static_cast<int>(held.tokens.size())
                                : common_length(held.tokens, all.first(all.size() - 1));
    const int start = runner.resumable(held.seq, wanted);
    runner.truncate(held.seq, start);
    runner.set_checkpoints(held.seq, {});
    held.tokens.resize(start);

    const auto rest = is_head_ ? all.last(request.hidden.size() / hidden_) : all.subspan(start);
    const auto count = static_cast<int>(rest.size());
    if (count == 0 || start + count + request.most > runner.capacity().context ||
        (is_head_ && count > room) || std::ranges::max(rest) >= vocab_) {
      return std::nullopt;
    }
    Item item = {.seq = held.seq,
                 .start = start,
                 .tokens = {rest.begin(), rest.begin() + std::min(count, room)},
                 .outputs = count <= room ? 1 : 0,
                 .want_logits = true};
    item.hidden = request.hidden;
    item.want_hidden = is_head_;
    return item;
  }

  // Adds the result's guess to the draft. Returns whether the item is now that for one more.
  bool take(Runner& runner, Drafting& one, ItemResult& result) const {
    const DraftRequest& request = *one.request;
    Item& item = one.item;
    Draft& draft = *one.draft;
    if (!is_head_ || draft.empty())
      one.held->tokens.insert(one.held->tokens.end(), item.tokens.begin(), item.tokens.end());
    if (item.outputs == 0) return false;

    const auto logits = std::span(result.logits).first(std::min(vocab_, target_vocab_));
    const Sampling& rules = request.sampling;
    std::vector<Token> seen;
    if (rules.repeat_penalty != 1) {
      std::ranges::copy_if(request.tokens, std::back_inserter(seen),
                           [&](Token token) { return token < vocab_; });
      for (const Guess guess : draft) seen.push_back(guess.token);
    }
    const auto position = static_cast<int>(request.tokens.size() + draft.size());
    const Token token = sample(logits, rules, position, seen);
    const Ground ground =
        ground_of_model(chance_of(token, logits, rules.temperature > 0 ? rules.temperature : 1));
    draft.push_back({token, ground});
    one.chance *= request.acceptance.chance(ground);
    if (std::ssize(draft) == request.most ||
        one.chance * request.acceptance.chance(Ground::kAnyModel) < request.least_chance) {
      return false;
    }

    item.start = item.end();
    item.tokens = {token};
    item.hidden = std::move(result.hidden);
    one.checkpoints.insert(item.start);
    runner.set_checkpoints(item.seq, one.checkpoints);
    return true;
  }

  std::unique_ptr<Worker> worker_;
  bool is_head_;
  int hidden_;
  Range layers_;
  int vocab_;
  int target_vocab_;
  double cost_;
  std::list<Held> held_;  // from the latest used
};

}  // namespace

std::shared_ptr<Drafter> make_model_drafter(std::unique_ptr<Worker> worker, const Model& model,
                                            const Model& target) {
  return std::make_shared<ModelDrafter>(std::move(worker), model, target);
}

}  // namespace pd
