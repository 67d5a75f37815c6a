#include "engine/device_set.h"

#include <xxhash.h>

#include <algorithm>

#include "backends/coreml/export.h"
#include "backends/remote/peer.h"
#include "base/error.h"
#include "base/system.h"
#include "engine/version.h"
#include "model/spec_identity.h"
#include "planner/calibrate.h"
#include "planner/profile_store.h"

namespace pd {
namespace {

using namespace std::chrono_literals;

// For all devices together: when an answer is waiting, and when measuring is what was asked for.
constexpr auto kQuickBudget = 800ms;
constexpr auto kThoroughBudget = 4000ms;
constexpr auto kAfterAnswerBudget = 500ms;  // for one device
constexpr int kSliceLayers = 3;

bool is_core_ml(const Placement& placement) {
  return !placement.backend->decodes() && !placement.peer;
}

// Speed follows from the model's shape and types, not from its values. Empty if there is no cache.
std::filesystem::path profile_file(const Model& model) {
  const std::string all =
      fmt::format("{} {} {} {} {} {}", describe_machine(), version(), commit(), model.type_name(),
                  model.bytes(), spec_identity_text(model.spec));
  try {
    return fmt::format("{}/profiles/{:016x}.json", cache_folder(),
                       XXH3_64bits(all.data(), all.size()));
  } catch (const Error&) {
    return {};
  }
}

// All that a device's speed depends on.
std::string profile_key(const Placement& placement, const ExportOptions& packages) {
  if (placement.peer) return placement.name + (placement.peer->options().q8 ? " q8" : "");
  const Backend& backend = *placement.backend;
  const int index = backend.uses_host_threads() ? 0 : placement.options.index;
  const std::string detail = backend.devices()[index].detail;
  std::string key = fmt::format("{}:{}, {}, {} threads, context {}", backend.name(), index,
                                detail.substr(0, detail.find(',')), placement.host_threads(),
                                placement.options.context);
  if (!placement.parts.empty())
    key += fmt::format(", {} threads beside", placement.options.threads);
  if (!is_core_ml(placement)) return key;
  return key + fmt::format(", packages {} {} {} {} {} {}", packages.chunk, packages.context,
                           packages.layers_per_package, packages.weights_name(), packages.macos,
                           static_cast<int>(packages.attention));
}

planner::Profile calibrate_slice(const Placement& placement,
                                 const std::shared_ptr<const Model>& model,
                                 std::chrono::milliseconds budget) {
  const ModelSpec& spec = model->spec;
  const int layers = std::min(kSliceLayers, spec.layer_count());
  const auto start = Clock::now();
  const std::unique_ptr<Runner> runner = placement.load(planner::slice_of(model, layers));
  const double load_ms = milliseconds(Clock::now() - start) * spec.layer_count() / layers;
  planner::Profile profile = planner::calibrate(
      *runner, spec, {budget, layers == spec.layer_count() ? layers : layers - 1});
  profile.load_ms = load_ms;
  return profile;
}

}  // namespace

std::string holdings_text(std::span<const Holding> holdings) {
  std::string text;
  for (const Holding& one : holdings) {
    text += fmt::format("{}{} holds {} ({})", text.empty() ? "" : "; ", one.device, one.what,
                        format_bytes(one.weight_bytes));
  }
  return text;
}

DeviceSet::DeviceSet(std::shared_ptr<const Model> model, const EngineOptions& options,
                     Measure measure)
    : model_(std::move(model)),
      warn_(options.warn),
      info_(options.info),
      packages_(options.core_ml.shape),
      only_prompt_(options.only_prompt),
      threads_(options.thread_count()),
      placements_(place(options, *model_)) {
  for (const Placement& placement : placements_.devices) {
    Member& member = members_.emplace_back(Member{&placement});
    if (!placement.optional) load(member);
    if (const int held = members_.front().worker->capacity().context; held < options.context) {
      fail("{} has memory for a context of {} tokens, not {}; lower --context", placement.name,
           held, options.context);
    }
  }
  const std::size_t named = placements_.readers.size();
  if (measure != Measure::kIfNeeded || named == 2 || (named == 0 && members_.size() > 1)) {
    measure_all(measure);
  }
}

DeviceSet::~DeviceSet() { save(); }

void DeviceSet::load(Member& member) {
  const Placement& placement = *member.placement;
  if (const auto holdings = placement.backend->holdings(*model_, placement.options);
      !holdings.empty())
    info_(holdings_text(holdings));
  if (const std::size_t free = available_memory();
      &member == &members_.front() && placement.backend->name() == "cpu" &&
      model_->converted.empty() && model_->bytes() > free) {
    warn_(
        fmt::format("the weights take {} and {} of memory is free, so some will be read from the "
                    "disk for every token; a smaller model or type would be far faster",
                    format_bytes(model_->bytes()), format_bytes(free)));
  }
  const auto start = Clock::now();
  member.worker = std::make_unique<Worker>(placement.name, [&] { return placement.load(model_); });
  member.load_ms = milliseconds(Clock::now() - start);
  if (member.profile) member.profile->load_ms = member.load_ms;
  if (const std::string trouble = placement.peer ? placement.peer->status().trouble : "";
      !trouble.empty()) {
    warn_(fmt::format("{} will be used once it answers ({})", placement.name, trouble));
  }
}

void DeviceSet::measure_all(Measure measure) {
  file_ = profile_file(*model_);
  planner::Profiles known;
  if (measure != Measure::kAfresh) known = planner::read_profiles(file_);
  std::vector<Member*> unmeasured;
  for (Member& member : members_) {
    const std::string key = profile_key(*member.placement, packages_);
    const auto [entry, is_new] =
        profiles_.try_emplace(key, std::make_shared<planner::Profile>(known[key]));
    member.profile = entry->second;
    const bool decodes = &member == &members_.front();
    if (member.worker) {
      member.profile->capacity = member.worker->capacity();
      // Only a later load shows what `auto` would wait for: the first may have exported.
      if (known[key].load_ms == 0 || (!decodes && member.load_ms < known[key].load_ms))
        member.profile->load_ms = member.load_ms;
    }
    const bool lacks_answers =
        decodes && measure != Measure::kIfNeeded && member.profile->answers.empty();
    if (!is_new || (!member.profile->reads.empty() && !lacks_answers)) continue;
    if (is_core_ml(*member.placement) && !member.worker) {
      member.obstacle = "it needs an export first";
      info_(
          "to let the Neural Engine help, export the model once: pd-engine plan MODEL --prefill "
          "ane");
    } else if (!member.placement->peer || member.placement->peer->status().trouble.empty()) {
      unmeasured.push_back(&member);
    }
  }

  const auto budget = measure == Measure::kIfNeeded ? kQuickBudget : kThoroughBudget;
  for (Member* member : unmeasured) {
    try {
      calibrate(*member, budget / std::ssize(unmeasured));
    } catch (const Error& error) {
      const std::string& name = member->placement->name;
      if (measure != Measure::kIfNeeded) fail("cannot measure {}: {}", name, error.what());
      warn_(fmt::format("cannot measure {}: {}", name, error.what()));
      // A worker may only have been busy, and is measured by its first prompt.
      if (member->placement->optional) member->obstacle = "it could not be measured";
      if (member == &members_.front() && placements_.readers.empty()) placements_.readers = {0};
    }
  }
  if (!unmeasured.empty()) save();
}

// A device that may never be worth loading is measured on a few layers.
void DeviceSet::calibrate(Member& member, std::chrono::milliseconds budget) {
  const ModelSpec& spec = model_->spec;
  planner::Profile& profile = *member.profile;
  if (member.worker) {
    planner::Profile fresh;
    member.worker->borrow([&](Runner& runner) {
      fresh = planner::calibrate(runner, spec,
                                 {budget, spec.layer_count(), &member == &members_.front()});
    });
    fresh.load_ms = member.load_ms;
    if (profile.reads.empty()) {
      profile = std::move(fresh);
    } else {
      profile.answers = std::move(fresh.answers);  // it had only been measured as a helper
    }
    return;
  }
  profile = calibrate_slice(*member.placement, model_, budget);
}

planner::Planner DeviceSet::make_planner() const {
  std::vector<planner::Planner::Member> members;
  for (const Member& member : members_) {
    const Placement& placement = *member.placement;
    planner::Planner::Member& added = members.emplace_back(planner::Planner::Member{
        placement.name, member.worker ? member.worker->capacity() : member.profile->capacity,
        placement.host_threads(), member.profile});
    // So that it is listed, with its obstacle.
    if (added.capacity.context == 0) added.capacity = members.front().capacity;
    if (placement.peer) added.trouble = [peer = placement.peer] { return peer->status().trouble; };
  }
  return {model_->spec, std::move(members), placements_.readers};
}

planner::Situation DeviceSet::situation(int prompt_tokens) const {
  planner::Situation situation = make_planner().situation(prompt_tokens);
  for (std::size_t i = 0; i < members_.size(); ++i) {
    const Member& member = members_[i];
    planner::Device& device = situation.devices[i];
    if (!member.obstacle.empty()) device.obstacle = member.obstacle;
    if (member.worker) continue;
    device.load_ms = member.profile->load_ms;
    device.weight_bytes = model_->bytes();
    if (is_core_ml(*member.placement) && member.obstacle.empty())
      device.weight_bytes = coreml::resident_bytes(*model_, packages_);
    // A card has said for itself whether the weights fit.
    if (member.placement->backend->name() != "cuda") device.free_bytes = available_memory();
  }
  return situation;
}

// An engine that will stay loads what pays for a prompt of any length.
std::vector<bool> DeviceSet::worth_loading() const {
  const int context = members_.front().worker->capacity().context;
  planner::Situation now = situation(1);
  std::vector<int> lengths = {std::min(only_prompt_, context)};
  if (only_prompt_ == 0) {
    lengths = {std::min(128, context), std::min(1024, context), std::min(8192, context)};
    for (planner::Device& device : now.devices) device.load_ms = 0;
  }
  std::vector<bool> wanted(members_.size());
  for (const int length : lengths) {
    now.prompt_tokens = length;
    const planner::Choice choice = planner::choose(now);
    for (const int reader : choice.plan().readers) wanted[reader] = true;
  }
  return wanted;
}

DeviceSet::Loaded DeviceSet::take_workers() {
  expected_ = situation(1);
  const std::vector<bool> wanted = worth_loading();
  for (std::size_t i = 0; i < members_.size(); ++i) {
    try {
      if (wanted[i] && !members_[i].worker) load(members_[i]);
    } catch (const Error& error) {
      warn_(fmt::format("not using {}: {}", members_[i].placement->name, error.what()));
    }
  }
  std::erase_if(members_, [](const Member& member) { return !member.worker; });
  Loaded loaded = {{}, make_planner()};
  for (Member& member : members_) loaded.workers.push_back(std::move(member.worker));
  return loaded;
}

planner::Situation DeviceSet::expected(int prompt_tokens) const {
  planner::Situation situation = expected_;
  situation.prompt_tokens = prompt_tokens;
  for (std::size_t i = 0; i < situation.devices.size(); ++i) {
    if (const auto& peer = placements_.devices[i].peer) {
      situation.devices[i].obstacle = peer->status().trouble;
    }
  }
  return situation;
}

bool DeviceSet::shares_threads() const {
  const Placement& decoder = placements_.devices.front();
  return decoder.backend->uses_host_threads() && decoder.options.threads < threads_;
}

DeviceSet::Unsplit DeviceSet::unsplit(planner::Speed seen, Range read) {
  const Placement& ours = placements_.devices.front();
  std::vector<Placement> loaded;
  loaded.reserve(members_.size());
  for (const Member& member : members_) loaded.push_back(*member.placement);
  const Placement placement = place_unsplit(*model_, loaded, threads_, ours.options.context);
  const bool is_loaded = std::ranges::count(loaded, placement.backend, &Placement::backend) > 0;

  file_ = profile_file(*model_);
  planner::Profiles known = planner::read_profiles(file_);
  for (const auto& [key, profile] : profiles_) known[key] = *profile;
  // What a few layers gave lacks the answer's rate, and must not pass for a decoder's profile.
  const std::string whole = profile_key(placement, packages_);
  const bool shares_weights = is_loaded && placement.backend->uses_host_threads();
  const std::string key =
      shares_weights || !known[whole].reads.empty() ? whole : whole + ", a slice";
  planner::Profile profile = known[key];

  const auto decoder = [&] {
    return planner::Device{placement.name, profile.capacity, planner::fit(profile, model_->spec)};
  };
  const auto doubtful = [&] {
    return profile.answers.empty() ||
           (placement.same_device(ours) &&
            planner::seems_too_slow(planner::speed_alone(decoder(), read.begin, read.end, 1), seen,
                                    shares_threads()));
  };
  if (profile.reads.empty() || (shares_weights && doubtful())) {
    profile = measure_unsplit(placement, is_loaded);
    profiles_[key] = std::make_shared<planner::Profile>(profile);
    save();
  }
  return {decoder(), placement.same_device(ours),
          !profile.answers.empty() && (shares_threads() || !placement.same_device(ours))};
}

// Another runner on the processor shares the weights. Any other would copy them, so it gets a few
// layers; and a card that the user has kept us off is left alone.
planner::Profile DeviceSet::measure_unsplit(const Placement& placement, bool loaded) const {
  const ModelSpec& spec = model_->spec;
  const bool on_host = placement.backend->uses_host_threads();
  if (!loaded && !on_host) fail("{} has not been measured", placement.name);
  if (loaded && on_host) {
    return planner::calibrate(*placement.load(model_), spec,
                              {kAfterAnswerBudget, spec.layer_count(), true});
  }
  return calibrate_slice(placement, model_, kAfterAnswerBudget);
}

void DeviceSet::save() const noexcept {
  try {
    planner::Profiles measured;
    for (const auto& [key, profile] : profiles_) {
      if (!profile->reads.empty()) measured[key] = *profile;
    }
    if (!measured.empty() && !file_.empty()) planner::write_profiles(file_, measured);
  } catch (const std::exception& error) {
    warn_(fmt::format("the devices will be measured again next time: {}", error.what()));
  }
}

}  // namespace pd
