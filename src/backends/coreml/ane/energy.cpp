#include "backends/coreml/ane/energy.h"

#include <cstdint>
#include <utility>

#include "backends/coreml/ane/objc.h"

namespace pd {

using ane::Id;

// Core Foundation's strings, arrays and dictionaries are Foundation's objects too.
struct EnergyMeter::State {
  ane::ObjC objc;
  ane::Ref channels = objc.adopt(nullptr);
  ane::Ref subscribed = objc.adopt(nullptr);
  ane::Ref subscription = objc.adopt(nullptr);
  std::optional<Joules> last;

  explicit State(const std::filesystem::path& stand_in) : objc(stand_in) {
    const ane::Pool pool(objc);
    using Word = std::uint64_t;
    channels.reset(objc.symbol<Id(Id, Id, Word, Word, Word)>("IOReportCopyChannelsInGroup")(
        objc.string("Energy Model"), nullptr, 0, 0, 0));
    if (!channels) fail("there are no counters");
    Id granted = nullptr;
    subscription.reset(objc.symbol<Id(Id, Id, Id*, Word, Id)>("IOReportCreateSubscription")(
        nullptr, channels.get(), &granted, 0, nullptr));
    subscribed.reset(granted);
    if (!subscription || !subscribed) fail("the counters cannot be read");
  }

  Joules read() const {
    const ane::Pool pool(objc);
    const ane::Ref sample = objc.adopt(objc.symbol<Id(Id, Id, Id)>("IOReportCreateSamples")(
        subscription.get(), subscribed.get(), nullptr));
    Joules sum;
    Id all = objc.send(sample.get(), "objectForKey:", objc.string("IOReportChannels"));
    for (Id channel : objc.elements(all)) {
      const auto text = [&](const char* call) {
        return objc.text(objc.symbol<Id(Id)>(call)(channel));
      };
      // Larger chips have one for each die. Other channels are parts of these.
      const std::string name = text("IOReportChannelGetChannelName");
      double* part = name.starts_with("ANE")        ? &sum.neural_engine
                     : name == "GPU Energy"         ? &sum.gpu
                     : name.ends_with("CPU Energy") ? &sum.cpu
                                                    : nullptr;
      if (!part) continue;
      const std::string unit = text("IOReportChannelGetUnitLabel");
      const double joules = unit.starts_with("mJ")   ? 1e-3
                            : unit.starts_with("uJ") ? 1e-6
                            : unit.starts_with("nJ") ? 1e-9
                                                     : 0;
      if (joules == 0) fail("the unit {} is unknown", unit);
      const auto count = objc.symbol<std::int64_t(Id, int)>("IOReportSimpleGetIntegerValue");
      *part += joules * static_cast<double>(count(channel, 0));
    }
    return sum;
  }
};

EnergyMeter::EnergyMeter(const std::filesystem::path& stand_in) {
  try {
    state_ = std::make_unique<State>(stand_in);
  } catch (const Error&) {
    state_.reset();
  }
}

EnergyMeter::~EnergyMeter() = default;

std::optional<Joules> EnergyMeter::take() {
  if (!state_) return std::nullopt;
  try {
    const Joules now = state_->read();
    const std::optional<Joules> before = std::exchange(state_->last, now);
    if (!before || now.total() == 0) return std::nullopt;
    return Joules{now.neural_engine - before->neural_engine, now.gpu - before->gpu,
                  now.cpu - before->cpu};
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace pd
