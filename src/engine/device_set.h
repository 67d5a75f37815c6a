#pragma once

#include <chrono>
#include <filesystem>
#include <map>
#include <memory>
#include <vector>

#include "engine/devices.h"
#include "planner/gain.h"
#include "planner/planner.h"
#include "scheduler/worker.h"

namespace pd {

// One line on where a spread model's weights lie.
std::string holdings_text(std::span<const Holding> holdings);

// The devices that one engine could use: it loads them, measures them if there is a choice to make,
// and keeps the measurements for next time. For one thread at a time; its functions throw Error.
class DeviceSet {
 public:
  enum class Measure { kIfNeeded, kAlways, kAfresh };

  // Loads the decoder, the named devices and the peers.
  DeviceSet(std::shared_ptr<const Model> model, const EngineOptions& options,
            Measure measure = Measure::kIfNeeded);
  // Saves what the planner has learnt, so it must outlive the scheduler.
  ~DeviceSet();
  DeviceSet(const DeviceSet&) = delete;
  DeviceSet& operator=(const DeviceSet&) = delete;

  const Placements& placements() const { return placements_; }

  // For a prompt on idle devices, counting the cost of those that are not loaded.
  planner::Situation situation(int prompt_tokens) const;

  struct Loaded {
    std::vector<std::unique_ptr<Worker>> workers;
    planner::Planner planner;
  };
  // Loads the optional devices that will pay, and gives all that are loaded away. Call it once.
  Loaded take_workers();

  // The rest is for afterwards, while no request is under way.

  // As `situation` was before `take_workers`, but for the workers that have come or gone since.
  planner::Situation expected(int prompt_tokens) const;

  // Whether the decoder has given threads up to another runner.
  bool shares_threads() const;

  struct Unsplit {
    planner::Device decoder;
    bool same_device = false;          // as our decoder
    bool decodes_differently = false;  // from ours, and at a rate that is known
  };
  // The decoder that no device flags would give. It is measured, briefly, unless that has been done
  // and squares with what we have just `seen` of the positions `read`.
  Unsplit unsplit(planner::Speed seen, Range read);

 private:
  struct Member {
    const Placement* placement = nullptr;
    std::unique_ptr<Worker> worker;  // null until it is loaded
    std::shared_ptr<planner::Profile> profile;
    std::string obstacle;
    double load_ms = 0;
  };

  void load(Member& member);
  void measure_all(Measure measure);
  void calibrate(Member& member, std::chrono::milliseconds budget);
  planner::Planner make_planner() const;
  planner::Profile measure_unsplit(const Placement& placement, bool loaded) const;
  std::vector<bool> worth_loading() const;
  void save() const noexcept;

  std::shared_ptr<const Model> model_;
  Warn warn_;
  Warn info_;
  ExportOptions packages_;
  int only_prompt_;
  int threads_;
  Placements placements_;
  std::vector<Member> members_;
  planner::Situation expected_;
  std::filesystem::path file_;
  std::map<std::string, std::shared_ptr<planner::Profile>> profiles_;
};

}  // namespace pd
