#include "planner/planner.h"

#include <algorithm>

#include "base/system.h"

namespace pd::planner {
namespace {

constexpr double kLinkSampleBytes = 4 << 20;  // less shows only fixed costs

// One request that was held up, say by a sleeping laptop, must not overturn what is known. But a
// device that is slower at one size is probably so at all, and the old samples move part of the
// way.
Sample reconcile(Sample sample, std::vector<Sample>& old, const Cost& cost, const Device& device) {
  sample.ms = std::max(sample.ms, 1e-3);
  if (old.empty()) return sample;
  const double expected = cost.of(sample.tokens, device.capacity);
  sample.ms = std::min(sample.ms, 3 * expected);
  for (Sample& one : old) one.ms *= std::pow(sample.ms / expected, 0.3);
  return sample;
}

}  // namespace

Planner::Planner(ModelSpec spec, std::vector<Member> members, std::vector<int> named)
    : spec_(std::move(spec)),
      members_(std::move(members)),
      idle_{.layers = spec_.layer_count(),
            .retention = Retention(spec_),
            .cores = usable_cores(),
            .named = std::move(named)} {
  for (const Member& member : members_) {
    idle_.devices.push_back({.name = member.name,
                             .capacity = member.capacity,
                             .measured = false,
                             .host_threads = member.host_threads});
  }
  refit();
}

void Planner::refit() {
  for (std::size_t i = 0; i < members_.size(); ++i) {
    if (!members_[i].profile) continue;
    idle_.devices[i].rates = fit(*members_[i].profile, spec_);
    idle_.devices[i].measured = !members_[i].profile->reads.empty();
  }
}

Situation Planner::situation(int prompt_tokens) const {
  Situation now = idle_;
  now.prompt_tokens = prompt_tokens;
  for (std::size_t i = 0; i < members_.size(); ++i) {
    if (members_[i].trouble) now.devices[i].obstacle = members_[i].trouble();
  }
  return now;
}

void Planner::learn(const Situation& situation, const Plan& plan, const Times& times) {
  Profile* decoder = members_[kDecoder].profile.get();
  if (!decoder) return;
  double all_bytes = 0;
  for (std::size_t i = 0; i < plan.shares.size(); ++i) {
    const auto [index, tokens] = plan.shares[i];
    const Device& device = situation.devices[index];
    Profile& profile = *members_[index].profile;
    Sample sample = {tokens, times.busy_ms[i]};
    const double bytes = handed_bytes(situation, tokens);
    if (index != kDecoder) all_bytes += bytes;

    if (!device.capacity.holds_kv) {
      // Without a report, the time for a prompt that it had cached may have been all the link's.
      if (!times.remote && device.held > tokens.begin) continue;
      sample = profile.take_link_from(sample, bytes,
                                      times.remote.value_or(RemoteTiming{device.held, sample.ms}));
    }
    if (plan.readers.size() == 2 && i < 2) {
      sample.ms /= crowding(situation, plan.readers[0], plan.readers[1]);
    }
    if (index == kDecoder && tokens.size() == 1) {
      profile.add_answer(reconcile(sample, profile.answers, device.rates.answer, device));
    } else {
      profile.add_read(reconcile(sample, profile.reads, device.rates.read, device));
    }
  }
  if (all_bytes >= kLinkSampleBytes && times.import_ms > 0) {
    decoder->link_bytes_a_ms = (decoder->link_bytes_a_ms + all_bytes / times.import_ms) / 2;
  }
  refit();
  // A wrong guess at another machine's cache says nothing of the next request.
  if (!times.remote ||
      std::abs(times.remote->cached - situation.devices[plan.readers.front()].held) <= 1) {
    correct(situation, plan, times.first_token_ms);
  }
}

// For what the rates, even now, do not explain: threads that must wake, and devices that get in
// each other's way.
void Planner::correct(Situation situation, const Plan& plan, double first_token_ms) {
  situation.corrections.clear();
  situation.named = plan.readers;
  for (std::size_t i = 0; i < members_.size(); ++i)
    situation.devices[i].rates = idle_.devices[i].rates;
  const double ratio =
      std::clamp(first_token_ms / choose(situation).plan().first_token_ms, 0.5, 2.0);
  const Kind kind =
      kind_of(plan.readers, situation.prompt_tokens - plan.shares.front().tokens.begin);
  // A plan that lost through one slow request would never run again, so its correction fades.
  for (auto& [other, factor] : idle_.corrections) {
    if (other.second == kind.second && other != kind) factor = std::pow(factor, 0.7);
  }
  double& correction = idle_.corrections.try_emplace(kind, 1).first->second;
  correction = std::sqrt(correction * ratio);
}

}  // namespace pd::planner
