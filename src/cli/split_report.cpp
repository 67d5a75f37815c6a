#include "cli/split_report.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "engine/device_set.h"
#include "planner/gain.h"

namespace pd::cli {
namespace {

int cached_tokens(const Reply& reply) {
  return reply.plan.front().device == kCache ? reply.plan.front().end : 0;
}

// Those that were named, or given with --peer.
std::vector<std::string> unused_devices(const Reply& reply, const DeviceSet& device_set) {
  const std::vector<Placement>& devices = device_set.placements().devices;
  planner::Situation situation = device_set.expected(static_cast<int>(reply.prompt_ids.size()));
  situation.devices.front().held = cached_tokens(reply);
  const auto workers =
      std::ranges::count_if(devices, [](const Placement& one) { return one.peer != nullptr; });
  std::vector<std::string> clauses;
  for (int i = 1; i < std::ssize(devices); ++i) {
    const Placement& device = devices[i];
    if (device.optional || std::ranges::count(reply.plan, device.name, &Reply::Part::device) > 0) {
      continue;
    }
    const bool failed = std::ranges::any_of(reply.notes, [&](const std::string& note) {
      return note.starts_with(device.name + " failed");
    });
    clauses.push_back(fmt::format("{} not used: {}",
                                  device.peer && workers == 1 ? "worker" : device.name,
                                  failed ? "it failed" : planner::why_unused(situation, i)));
  }
  return clauses;
}

// A first step pages the weights in or picks kernels, split or not, and a profile is of later ones.
// Where the decoder read only the last token, that shows as the time beyond any other token's.
double warm_up_ms(const Reply& reply, double token_ms) {
  const Reply::Part& last = reply.plan.back();
  if (cached_tokens(reply) > 0 || last.end - last.start > 1 || token_ms == 0) return 0;
  return std::max(last.end_ms - last.start_ms - token_ms, 0.0);
}

std::string compare_with_unsplit(const Reply& reply, DeviceSet& device_set) {
  const int outputs = static_cast<int>(reply.output_ids.size());
  // The estimate is for plain steps, so a rate with drafts cannot be held against it.
  const bool is_plain = reply.timings.drafted == 0;
  const planner::Speed split = {reply.timings.ttft_ms,
                                outputs > 1 && is_plain ? 1e3 / reply.timings.decode_tok_s : 0};
  const Range read = {cached_tokens(reply), static_cast<int>(reply.prompt_ids.size())};
  try {
    const DeviceSet::Unsplit unsplit = device_set.unsplit(split, read);
    planner::Speed speed = planner::speed_alone(unsplit.decoder, read.begin, read.end, outputs);
    if (unsplit.same_device) speed.first_token_ms += warm_up_ms(reply, split.token_ms);
    if (!unsplit.decodes_differently || !is_plain) speed.token_ms = 0;
    return fmt::format("{}: without it, about {:.{}f} ms to the first token{} (estimated)",
                       planner::name_gain(split, speed, outputs), speed.first_token_ms,
                       speed.first_token_ms < 10 ? 1 : 0,
                       speed.token_ms > 0 ? fmt::format(" and {:.{}f} tok/s", 1e3 / speed.token_ms,
                                                        speed.token_ms > 100 ? 1 : 0)
                                          : "");
  } catch (const Error& error) {
    return fmt::format("gain unknown, since {}; `pd-engine plan` with these flags compares",
                       error.what());
  }
}

}  // namespace

void SplitReport::add(const Reply& reply, Engine& engine, Console& console) {
  if (reply.output_ids.empty() || reply.plan.empty()) return;
  std::vector<std::string> helpers;
  for (const Reply::Part& part : reply.plan) {
    if (part.device != kCache && part.device != reply.decode_device) helpers.push_back(part.device);
  }
  if (std::exchange(helpers_, helpers) == helpers) return;

  DeviceSet& device_set = engine.device_set();
  std::vector<std::string> clauses = unused_devices(reply, device_set);
  // A helper that read nothing may still have cost time, or the decoder's threads.
  if (!helpers.empty() ||
      (!clauses.empty() && (reply.fallbacks > 0 || device_set.shares_threads()))) {
    clauses.insert(clauses.begin(), compare_with_unsplit(reply, device_set));
  }
  if (!clauses.empty()) console.info(fmt::format("split    {}", fmt::join(clauses, "; ")));
}

}  // namespace pd::cli
