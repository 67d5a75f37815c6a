#include "server/model_pool.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "model/hub/model_name.h"
#include "server/api_error.h"

namespace pd::server {
namespace {

constexpr std::chrono::milliseconds kPollInterval(20);

bool files_have_changed(const ServedModel& model) {
  try {
    model.engine().model().check_files();
    return false;
  } catch (const Error&) {
    return true;
  }
}

}  // namespace

ModelPool::ModelPool(PoolOptions options)
    : options_(std::move(options)), budget_(options_.memory, false), loader_([this] { work(); }) {}

ModelPool::~ModelPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  loader_.join();
}

std::vector<ModelOffer> ModelPool::offers() {
  const std::lock_guard lock(offers_mutex_);
  return options_.offers();
}

std::vector<ModelLease> ModelPool::loaded() {
  std::vector<ModelLease> models;
  const std::lock_guard lock(mutex_);
  for (Resident& resident : residents_) {
    if (!resident.is_leaving) models.push_back(lease(resident, false));
  }
  return models;
}

// The client's text is only ever compared with the names on offer.
ModelOffer ModelPool::find_offer(const std::string& name) {
  const std::vector<ModelOffer> all = offers();
  if (all.size() == 1) return all.front();
  std::vector<std::string> names(all.size());
  std::ranges::transform(all, names.begin(), &ModelOffer::name);
  const std::vector<std::string> matches =
      match_names(without_address(name, {}), names, NameMatch::kOpening);
  if (matches.size() == 1) return *std::ranges::find(all, matches.front(), &ModelOffer::name);
  throw ApiError(name.empty() ? 400 : 404,
                 fmt::format("model must name one of these: {}",
                             fmt::join(matches.empty() ? names : matches, ", ")),
                 "model", name.empty() ? "" : "model_not_found");
}

// The lock is held now, and may not be when the lease ends.
ModelLease ModelPool::lease(Resident& resident, bool counts_as_use) {
  ++resident.users;
  return {resident.model.get(), [this, &resident, counts_as_use](const ServedModel*) {
            const std::lock_guard lock(mutex_);
            --resident.users;
            if (counts_as_use) resident.last_used = Clock::now();
            changed_.notify_all();
          }};
}

ModelLease ModelPool::use_if_loaded(const std::string& name) {
  for (Resident& resident : residents_) {
    if (resident.is_leaving || resident.model->name != name) continue;
    if (!files_have_changed(*resident.model)) return lease(resident, true);
    resident.is_leaving = true;
  }
  return nullptr;
}

ModelLease ModelPool::acquire(const std::string& name, const std::function<bool()>& abandoned) {
  std::shared_ptr<Load> load;  // outlives the lock, since it may hold a lease
  std::unique_lock lock(mutex_);
  if (ModelLease model = use_if_loaded(name)) return model;
  lock.unlock();
  const ModelOffer offer = find_offer(name);
  lock.lock();
  if (ModelLease model = use_if_loaded(offer.name)) return model;

  for (const auto& [queued, waiting] : queue_) {
    if (!load && queued == offer.name) load = waiting.lock();
  }
  if (!load) {
    load = std::make_shared<Load>(Load{offer});
    queue_.emplace_back(offer.name, load);
    changed_.notify_all();
  }
  while (!changed_.wait_for(lock, kPollInterval, [&] { return load->model || load->failure; })) {
    if (abandoned()) throw ApiError(503, "the server stopped before the model was loaded");
  }
  if (load->failure) std::rethrow_exception(load->failure);
  return load->model;
}

void ModelPool::work() {
  while (true) {
    std::shared_ptr<Load> next;  // outlives the lock, since it may hold a lease
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (stopping_) return;
    next = queue_.front().second.lock();
    // It may have been about to leave when it was asked for, and then have stayed.
    if (next) next->model = use_if_loaded(next->offer.name);
    if (next && !next->model) {
      lock.unlock();
      std::optional<Resident> made;
      std::exception_ptr failure;
      try {
        made = load(next->offer, [&] { return next.use_count() > 1; });
      } catch (const OverBudget& error) {
        failure = std::make_exception_ptr(ApiError(400, error.what(), "model", "model_too_large"));
      } catch (const std::exception& error) {
        // The cause may name a file.
        options_.engine.warn(fmt::format("cannot load {}: {}", next->offer.name, error.what()));
        failure = std::make_exception_ptr(
            ApiError(500, "the model could not be loaded; the server's log has the cause"));
      }
      lock.lock();
      next->failure = failure;
      if (made && made->model) next->model = lease(residents_.emplace_back(std::move(*made)), true);
      // Someone has come to wait since all had left.
      if (!next->model && !failure && next.use_count() > 1) continue;
    }
    queue_.pop_front();
    for (Resident& resident : residents_)
      resident.is_leaving = resident.is_leaving && files_have_changed(*resident.model);
    changed_.notify_all();
  }
}

// Gives no model if nobody waits for it any more.
ModelPool::Resident ModelPool::load(const ModelOffer& offer,
                                    const std::function<bool()>& is_wanted) {
  EngineOptions options = options_.engine;
  options.model = offer.path;
  const MemoryClaims to_open = budget_.to_open(options, read_config(offer.path).spec);
  while (make_some_room(to_open, is_wanted)) {
    if (!is_wanted()) return {};
  }
  const auto open = std::make_shared<OpenModel>(options);
  MemoryBudget::Fit fit = budget_.fit(options, *open->model);
  while (make_some_room(fit.claims, is_wanted)) {
    if (!is_wanted()) return {};
    fit = budget_.fit(options, *open->model);
  }

  auto responder = std::make_unique<Responder>(open, fit.options);
  responder->engine().warm_up();
  options.info(fmt::format("loaded {} ({})", offer.name, responder->engine().summary()));
  return {std::make_unique<ServedModel>(offer.name, std::move(responder)), std::move(fit.claims)};
}

// Unloads one model, and returns false if none needs to go.
bool ModelPool::make_some_room(const MemoryClaims& claims, const std::function<bool()>& is_wanted) {
  std::unique_lock lock(mutex_);
  while (Resident* resident = next_to_leave(claims)) {
    resident->is_leaving = true;
    if (resident->users == 0) unload(*resident, lock);
    if (!lock.owns_lock() || !is_wanted()) return true;
    changed_.wait_for(lock, kPollInterval);
  }
  return false;
}

ModelPool::Resident* ModelPool::next_to_leave(const MemoryClaims& claims) {
  MemoryClaims all = claims;
  for (const Resident& resident : residents_) {
    for (const auto& [memory, bytes] : resident.claims) all[memory] += bytes;
  }
  const auto is_in_the_way = [&](const Resident& resident) {
    return std::ranges::any_of(resident.claims, [&](const auto& claim) {
      return all[claim.first] > budget_.of(claim.first);
    });
  };
  const auto rank = [](const Resident& resident) {
    return std::tuple(resident.users > 0, !resident.is_leaving, resident.last_used);
  };
  Resident* first = nullptr;
  for (Resident& resident : residents_) {
    const bool is_stale = resident.users == 0 && files_have_changed(*resident.model);
    if ((is_stale || is_in_the_way(resident)) && (!first || rank(resident) < rank(*first)))
      first = &resident;
  }
  return first;
}

// Leaves the lock released.
void ModelPool::unload(Resident& resident, std::unique_lock<std::mutex>& lock) {
  std::unique_ptr<ServedModel> model = std::move(resident.model);
  residents_.remove_if([](const Resident& one) { return !one.model; });
  lock.unlock();
  options_.engine.info("unloaded " + model->name);
  model.reset();
  return_freed_memory();
}

}  // namespace pd::server
