#include "planner/profile.h"

#include <algorithm>
#include <array>
#include <bit>
#include <ctime>
#include <span>

#include "base/error.h"

namespace pd::planner {
namespace {

using Terms = std::array<double, 3>;  // what each field of a Cost is multiplied by

Terms terms_of(Range tokens, const Capacity& capacity, Windowed windowed) {
  const double padded = round_up(tokens.size(), capacity.chunk);
  // The pairs of a token before `end` and a position that has left its window.
  const auto unseen = [&](double end) {
    return std::pow(std::max(end - windowed.window, 0.0), 2) / 2;
  };
  return {std::ceil(1.0 * tokens.size() / capacity.step_tokens), padded,
          padded * (tokens.begin + padded / 2) -
              windowed.share * (unseen(tokens.begin + padded) - unseen(tokens.begin))};
}

Windowed windowed_part_of(const ModelSpec& spec) {
  Windowed windowed;
  double all = 0;
  for (int layer = 0; layer < spec.layer_count(); ++layer) {
    all += spec.attention_work(layer);
    const auto* attention = std::get_if<AttentionSpec>(&spec.layers[layer].mixer);
    if (!attention || attention->window == 0) continue;
    windowed.share += spec.attention_work(layer);
    windowed.window = std::max(windowed.window, attention->window);
  }
  if (all > 0) windowed.share /= all;
  return windowed;
}

void add(std::vector<Sample>& samples, Sample sample) {
  constexpr int kAlike = 3;
  const auto kind = [](const Sample& one) {
    const unsigned size = one.tokens.size();
    return std::pair(std::bit_width(size), std::bit_width(one.tokens.begin / std::max(size, 256U)));
  };
  if (std::ranges::count(samples, kind(sample), kind) >= kAlike) {
    samples.erase(std::ranges::find(samples, kind(sample), kind));
  }
  samples.push_back(sample);
}

// Least squares with no negative term, by improving one term at a time.
Cost fit_cost(std::span<const Sample> samples, const Capacity& capacity, double attention_share,
              Windowed windowed) {
  std::array<Terms, 3> products = {};
  Terms targets = {};
  const auto add_row = [&](Terms row, double weight, double target) {
    for (int i = 0; i < 3; ++i) {
      for (int j = 0; j < 3; ++j) products[i][j] += weight * weight * row[i] * row[j];
      targets[i] += weight * weight * row[i] * target;
    }
  };
  double token_ms = INFINITY;
  for (const Sample& sample : samples) {
    add_row(terms_of(sample.tokens, capacity, windowed), 1 / sample.ms, sample.ms);
    token_ms = std::min(token_ms, sample.ms / sample.tokens.size());
  }
  // Two faint preferences settle what the samples leave open. Being wrong about attention by its
  // whole share, or a step that costs as much as ten tokens, counts as an error of a few percent.
  add_row({0, -1, 1 / attention_share}, 0.03 / token_ms, 0);
  add_row({1, 0, 0}, samples.size() == 1 ? 0.003 / token_ms : 0, 0);

  Terms x = {};
  for (int round = 0; round < 3000; ++round) {
    for (int i = 0; i < 3; ++i) {
      double error = targets[i];
      for (int j = 0; j < 3; ++j) error -= products[i][j] * x[j];
      x[i] = std::max(x[i] + error / products[i][i], 0.0);
    }
  }
  return {x[0], x[1], x[2], windowed};
}

}  // namespace

double Cost::of(Range tokens, const Capacity& capacity) const {
  if (tokens.empty()) return 0;
  const Terms terms = terms_of(tokens, capacity, windowed);
  return step_ms * terms[0] + token_ms * terms[1] + position_ms * terms[2];
}

void Profile::add_read(Sample sample) {
  add(reads, sample);
  measured_at = std::time(nullptr);
}

void Profile::add_answer(Sample sample) { add(answers, sample); }

Sample Profile::take_link_from(Sample pull, double bytes, const RemoteTiming& remote) {
  const double transfer_ms = std::max(pull.ms - remote.latency_ms, 1e-3);
  const double rate = bytes / transfer_ms;
  // A link that kept up is at least this fast, and so is one that was idle while a prefix was read.
  const bool kept_up = transfer_ms < 1.2 * remote.read_ms;
  if (kept_up || remote.cached < pull.tokens.begin || link_bytes_a_ms == 0) {
    link_bytes_a_ms = std::max(link_bytes_a_ms, rate);
  } else {
    constexpr double kTellingBytes = 1 << 20;  // less shows mostly fixed costs
    link_bytes_a_ms *= std::pow(rate / link_bytes_a_ms, 0.7 * bytes / (bytes + kTellingBytes));
  }
  return {{remote.cached, pull.tokens.end}, kept_up ? pull.ms : remote.latency_ms + remote.read_ms};
}

Rates fit(const Profile& profile, const ModelSpec& spec) {
  Rates rates;
  if (profile.reads.empty()) return rates;
  // A pair of positions against a token, in operations, each of attention's being twice as dear.
  double q_dims = 0;
  for (int layer = 0; layer < spec.layer_count(); ++layer) q_dims += spec.attention_work(layer);
  const double attention_share = 4 * q_dims / spec.active_parameters();
  const Windowed windowed = windowed_part_of(spec);
  rates.answer = rates.read = fit_cost(profile.reads, profile.capacity, attention_share, windowed);
  if (!profile.answers.empty()) {
    rates.answer = fit_cost(profile.answers, profile.capacity, attention_share, windowed);
  }
  if (profile.link_bytes_a_ms > 0) rates.link_bytes_a_ms = profile.link_bytes_a_ms;
  return rates;
}

void check_plausible(const Profile& profile, const ModelSpec& spec) {
  if (profile.reads.empty()) return;
  const auto [least, most] =
      std::ranges::minmax(profile.reads, {}, [](const Sample& one) { return one.tokens.size(); });
  // Little work can hide behind a fixed cost, but not work that would show on any hardware.
  constexpr double kOperationsAMs = 1e12;
  const double more_ms =
      2.0 * spec.active_parameters() * (most.tokens.size() - least.tokens.size()) / kOperationsAMs;
  if (most.ms < 1.05 * least.ms && more_ms > 0.2 * least.ms) {
    fail("{} tokens took {:.2f} ms and {} took {:.2f}, so unfinished work was timed; report this",
         least.tokens.size(), least.ms, most.tokens.size(), most.ms);
  }
}

}  // namespace pd::planner
