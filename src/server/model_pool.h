#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <filesystem>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "engine/memory_budget.h"
#include "server/served_model.h"

namespace pd::server {

struct ModelOffer {
  std::string name;
  std::filesystem::path path;  // absolute, so that it cannot be taken for a hub id
};

struct PoolOptions {
  // The models that may be asked for now. It is called from any thread, one at a time.
  std::function<std::vector<ModelOffer>()> offers;
  EngineOptions engine;               // for every model; `info` hears of each that comes or goes
  std::optional<std::size_t> memory;  // as in MemoryBudget
};

// Loads models as requests name them, one at a time and in the order of asking. To make room, the
// idle model that was used longest ago leaves. If none is idle, a busy one finishes its requests
// and takes no more, so that no model waits for ever. Any thread may call it.
class ModelPool {
 public:
  explicit ModelPool(PoolOptions options);
  ~ModelPool();  // No lease may be left.

  std::vector<ModelOffer> offers();
  std::vector<ModelLease> loaded();

  // Waits until the model is loaded, and polls `abandoned` meanwhile. Throws ApiError.
  ModelLease acquire(const std::string& name, const std::function<bool()>& abandoned);

 private:
  struct Resident {
    std::unique_ptr<ServedModel> model;
    MemoryClaims claims;
    int users = 0;
    Clock::time_point last_used;
    bool is_leaving = false;
  };
  // Owned by those who wait for it, so that the model stays until each has had its turn.
  struct Load {
    ModelOffer offer;
    ModelLease model;
    std::exception_ptr failure;
  };

  ModelOffer find_offer(const std::string& name);
  ModelLease use_if_loaded(const std::string& name);
  ModelLease lease(Resident& resident, bool counts_as_use);
  void work();
  Resident load(const ModelOffer& offer, const std::function<bool()>& is_wanted);
  bool make_some_room(const MemoryClaims& claims, const std::function<bool()>& is_wanted);
  Resident* next_to_leave(const MemoryClaims& claims);
  void unload(Resident& resident, std::unique_lock<std::mutex>& lock);

  PoolOptions options_;
  MemoryBudget budget_;  // for the loading thread
  std::mutex offers_mutex_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Resident> residents_;
  std::deque<std::pair<std::string, std::weak_ptr<Load>>> queue_;  // the first is under way
  bool stopping_ = false;
  std::thread loader_;
};

}  // namespace pd::server
