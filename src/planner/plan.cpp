#include "planner/plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <optional>

namespace pd::planner {
namespace {

constexpr double kMargin = 1.03;  // by which each further step in complexity must win
constexpr int kTrialTokens = 32;  // enough to learn something of a device

class Forecast {
 public:
  explicit Forecast(const Situation& situation)
      : situation_(situation), cached_(device(kDecoder).held), length_(situation.prompt_tokens) {}

  Plan alone() const { return conclude({kDecoder}, {}, 0); }

  std::optional<Plan> split(int helper) const {
    const Share share = {helper, {cached_, end_for(helper)}};
    if (share.tokens.size() <= 0) return std::nullopt;
    return conclude({helper}, {share}, wait_ms(helper) + busy_ms(share));
  }

  std::optional<Plan> shared(int first, int second) const {
    const int end = end_for(second);
    const int last_cut = std::min(end_for(first), end - 1);
    if (last_cut <= cached_ || !device(second).capacity.holds_kv) return std::nullopt;
    const int chunk = std::min(device(first).capacity.chunk, last_cut - cached_);
    const int stride = round_up(std::max((last_cut - cached_) / 512, 1), chunk);
    const auto ms_at = [&](int cut) {
      return together_ms({first, {cached_, cut}}, {second, {cut, end}});
    };
    int best = last_cut;
    double best_ms = ms_at(best);
    for (int cut = cached_ + stride; cut < last_cut; cut += stride) {
      if (const double ms = ms_at(cut); ms < best_ms) std::tie(best, best_ms) = std::pair(cut, ms);
    }
    return conclude({first, second}, {{first, {cached_, best}}, {second, {best, end}}}, best_ms);
  }

 private:
  const Device& device(int index) const { return situation_.devices[index]; }
  double bytes(Range tokens) const { return handed_bytes(situation_, tokens); }

  int end_for(int index) const {
    return index == kDecoder ? length_ : std::min(length_ - 1, device(index).capacity.context);
  }

  // Into how many parts it cuts the layers, for handing KV over or for following another device.
  int stages(int index) const {
    const Capacity& capacity = device(index).capacity;
    return ceil_div(situation_.layers, capacity.holds_kv ? capacity.layer_group : 1);
  }

  // Until it can begin: loading, other prompts, and the part of the cached prefix that it lacks.
  double wait_ms(int index) const {
    const Device& one = device(index);
    const double lacking =
        one.capacity.holds_kv ? 1.0 * situation_.retention.slab_bytes({cached_}, one.held) : 0;
    return one.load_ms + one.rates.read.of({0, one.queued_tokens}, one.capacity) +
           lacking / one.rates.link_bytes_a_ms;
  }

  // Until the decoder holds the share's KV.
  double busy_ms(Share share, bool by_layer = false) const {
    const Device& one = device(share.device);
    Capacity capacity = one.capacity;
    if (share.device == kDecoder) {
      // Beside answers, the scheduler cuts a prompt into shorter steps.
      if (situation_.answers > 0) capacity.step_tokens = ceil_div(capacity.step_tokens, 4);
      return (share.tokens.size() == 1 ? one.rates.answer : one.rates.read)
          .of(share.tokens, capacity);
    }
    const double import_ms = bytes(share.tokens) / device(kDecoder).rates.link_bytes_a_ms;
    if (!capacity.holds_kv) {
      // It goes on from its own cache. Unless it goes layer by layer, nothing crosses until it has
      // read the part of the prefix that it lacks.
      const Range unread = {std::min(one.held, share.tokens.end - 1), share.tokens.end};
      const Range silent = {unread.begin, std::max(share.tokens.begin, unread.begin)};
      const double lead_ms =
          by_layer || silent.empty() ? one.rates.read.step_ms : one.rates.read.of(silent, capacity);
      const double link_ms = bytes(share.tokens) / one.rates.link_bytes_a_ms;
      return std::max(one.rates.read.of(unread, capacity), lead_ms + std::max(import_ms, link_ms));
    }
    const double read_ms = one.rates.read.of(share.tokens, capacity);
    return std::max(read_ms, import_ms) + std::min(read_ms, import_ms) / stages(share.device);
  }

  // The second starts one of the first's stages late, and has at least a stage left when that ends.
  double together_ms(Share first, Share second) const {
    const double slower = crowding(situation_, first.device, second.device);
    const double handed_ms = bytes(first.tokens) / device(second.device).rates.link_bytes_a_ms;
    const double a = slower * busy_ms(first, true);
    const double b = slower * busy_ms(second) + handed_ms;
    const double a_starts = wait_ms(first.device);
    const double b_starts = std::max(wait_ms(second.device), a_starts + a / stages(first.device));
    return std::max(a_starts + a + b / std::min(stages(first.device), stages(second.device)),
                    b_starts + b);
  }

  // Gives the decoder what the shares leave, once they are done after `ms`.
  Plan conclude(std::vector<int> readers, std::vector<Share> shares, double ms) const {
    Plan plan = {std::move(readers), std::move(shares), ms};
    const Share rest = {kDecoder,
                        {plan.shares.empty() ? cached_ : plan.shares.back().tokens.end, length_}};
    if (!rest.tokens.empty()) {
      // A last token does not queue behind other prompts.
      if (rest.tokens.size() > 1) plan.first_token_ms = std::max(ms, wait_ms(kDecoder));
      plan.first_token_ms += busy_ms(rest);
      plan.shares.push_back(rest);
    }
    const auto correction = situation_.corrections.find(kind_of(plan.readers, length_ - cached_));
    if (correction != situation_.corrections.end()) plan.first_token_ms *= correction->second;
    for (const Share& share : plan.shares) {
      if (plan.obstacle.empty()) plan.obstacle = obstacle(share, plan.readers.size() > 1);
      if (share.device == kDecoder && share.tokens.size() > 1) {
        plan.delay_ms += situation_.answers * busy_ms(share);
      }
    }
    return plan;
  }

  std::string obstacle(Share share, bool by_layer) const {
    const Device& one = device(share.device);
    const Retention& retention = situation_.retention;
    // Layer by layer, windows give nothing back until the last layer has been through.
    const std::size_t lag =
        by_layer ? retention.lag_bytes(share.tokens.end, share.tokens.size()) : 0;
    if (share.device == kDecoder) return lag > one.free_bytes ? "no memory for the KV" : "";
    if (!one.obstacle.empty()) return one.obstacle;
    if (one.capacity.holds_kv &&
        one.weight_bytes + retention.bytes({share.tokens.end}) + lag > one.free_bytes) {
      return one.weight_bytes > 0 ? "no memory for a second copy of the weights"
                                  : "no memory for the KV";
    }
    return one.measured ? "" : "not measured yet";
  }

  const Situation& situation_;
  int cached_;
  int length_;
};

std::vector<Plan> list_options(const Situation& situation) {
  const Forecast forecast(situation);
  const int count = static_cast<int>(situation.devices.size());
  std::vector<Plan> options = {forecast.alone()};
  const auto add = [&](std::optional<Plan> plan) {
    if (plan) options.push_back(std::move(*plan));
  };
  for (int helper = 1; helper < count; ++helper) add(forecast.split(helper));
  for (int first = 0; first < count; ++first) {
    for (int second = 0; second < count; ++second) {
      // Unless it is told otherwise the decoder goes second, since it has the last token anyway.
      const bool named = situation.named == std::vector{first, second};
      if (first != second && (first != kDecoder || named)) add(forecast.shared(first, second));
    }
  }
  return options;
}

std::optional<std::size_t> find_option(const Choice& choice, const std::vector<int>& readers) {
  const auto found = std::ranges::find(choice.options, readers, &Plan::readers);
  if (found == choice.options.end()) return std::nullopt;
  return found - choice.options.begin();
}

void obey(Choice& choice, const std::vector<int>& named) {
  std::optional<std::size_t> found = find_option(choice, named);
  choice.why = found ? "it was named" : "too little of the prompt is left for all that were named";
  for (const int reader : named) found = found ? found : find_option(choice, {reader});
  choice.chosen = found.value_or(0);
}

bool try_unmeasured(Choice& choice, const Situation& situation) {
  for (std::size_t i = 1; i < choice.options.size(); ++i) {
    const Plan& plan = choice.options[i];
    const Device& device = situation.devices[plan.readers.front()];
    if (plan.readers.size() == 1 && !device.measured && device.obstacle.empty() &&
        plan.shares.front().tokens.size() >= kTrialTokens) {
      choice.chosen = i;
      choice.why = "it has not been measured, and this will measure it";
      return true;
    }
  }
  return false;
}

void take_soonest(Choice& choice, const Situation& situation) {
  const auto score = [](const Plan& plan) {
    const auto hops = plan.readers == std::vector{kDecoder} ? 0 : plan.readers.size();
    return (plan.first_token_ms + plan.delay_ms) * std::pow(kMargin, hops);
  };
  std::vector<std::size_t> ranking;
  for (std::size_t i = 0; i < choice.options.size(); ++i) {
    if (choice.options[i].obstacle.empty()) ranking.push_back(i);
  }
  std::ranges::stable_sort(ranking, {}, [&](std::size_t i) { return score(choice.options[i]); });
  choice.chosen = ranking.front();
  if (ranking.size() == 1) {
    choice.why = "it is the only plan that can run";
    return;
  }
  const Plan& next = choice.options[ranking[1]];
  const double gain_ms = next.first_token_ms - choice.plan().first_token_ms;
  choice.why =
      fmt::format(fmt::runtime(gain_ms >= 0 ? "its first token comes {:.1f} ms before that of {}"
                               : next.delay_ms > choice.plan().delay_ms
                                   ? "it holds other answers up less, for {:.1f} ms more than {}"
                                   : "it is simpler, and only {:.1f} ms behind {}"),
                  std::abs(gain_ms), name_of(next, situation));
}

}  // namespace

Kind kind_of(const std::vector<int>& readers, int uncached_tokens) {
  return {readers, std::bit_width(static_cast<unsigned>(uncached_tokens - 1))};
}

Choice choose(const Situation& situation) {
  Choice choice = {list_options(situation)};
  if (!situation.named.empty()) {
    obey(choice, situation.named);
  } else if (!try_unmeasured(choice, situation)) {
    take_soonest(choice, situation);
  }
  return choice;
}

double handed_bytes(const Situation& situation, Range tokens) {
  Positions stops(situation.checkpoints.begin(), situation.checkpoints.lower_bound(tokens.end));
  stops.insert(tokens.end);
  return static_cast<double>(situation.retention.slab_bytes(stops, tokens.begin));
}

double crowding(const Situation& situation, int first, int second) {
  const int a = situation.devices[first].host_threads;
  const int b = situation.devices[second].host_threads;
  return std::max(1.0 * (a + b) / std::max({situation.cores, a, b}), 1.0);
}

std::string name_of(const Plan& plan, const Situation& situation) {
  std::string name;
  for (const int reader : plan.readers) {
    name += (name.empty() ? "" : "+") + situation.devices[reader].name;
  }
  return name;
}

}  // namespace pd::planner
