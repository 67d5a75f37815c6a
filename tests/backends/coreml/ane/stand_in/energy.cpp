// IOReport's energy counters. Each sample adds a joule to each, in one unit or another.

#include <atomic>
#include <cstdint>

#include "backends/coreml/ane/stand_in/runtime.h"

namespace pd::stand_in {

// NOLINTBEGIN(readability-identifier-naming): Apple's names.
extern "C" {

Id IOReportCopyChannelsInGroup(Id group, Id /*subgroup*/, std::uint64_t, std::uint64_t,
                               std::uint64_t) {
  if (text_of(group) != "Energy Model") violation("there is no group " + text_of(group));
  return fault("energy:fail") ? nullptr : create("Channels");
}

Id IOReportCreateSubscription(Id, Id channels, Id* granted, std::uint64_t, Id) {
  object(channels, "Channels");
  *granted = create("Granted");
  return create("Subscription");
}

Id IOReportCreateSamples(Id subscription, Id granted, Id) {
  object(subscription, "Subscription");
  object(granted, "Granted");
  static std::atomic<std::int64_t> samples = 0;
  const std::int64_t joules = ++samples;
  const auto channel = [&](const char* name, const char* unit, std::int64_t in_a_joule) {
    return make("Channel", joules * in_a_joule,
                {{"name", make_string(name)}, {"unit", make_string(unit)}});
  };
  Id all = make_array({channel("ANE0", "mJ", 1000), channel("ANE1", "uJ", 1'000'000),
                       channel("GPU Energy", "nJ", 1'000'000'000), channel("GPU", "mJ", 1000),
                       channel("CPU Energy", "mJ", 1000), channel("PCPU", "mJ", 1000)});
  return create("NSDictionary", {}, {{"IOReportChannels", all}});
}

Id IOReportChannelGetChannelName(Id channel) { return object(channel, "Channel").held.at("name"); }
Id IOReportChannelGetUnitLabel(Id channel) { return object(channel, "Channel").held.at("unit"); }
std::int64_t IOReportSimpleGetIntegerValue(Id channel, int) {
  return state<std::int64_t>(channel, "Channel");
}
}
// NOLINTEND(readability-identifier-naming)

}  // namespace pd::stand_in
