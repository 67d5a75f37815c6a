#include "server/response_store.h"

namespace pd::server {
namespace {

std::size_t bytes_of(const StoredResponse& stored) {
  return stored.response.capacity() + stored.items.capacity();
}

}  // namespace

void ResponseStore::put(const std::string& id, StoredResponse response) {
  if (bytes_of(response) > budget_) return;
  const std::lock_guard lock(mutex_);
  bytes_ += bytes_of(response);
  places_[id] =
      entries_.emplace(entries_.end(), id, std::make_shared<StoredResponse>(std::move(response)));
  while (bytes_ > budget_) drop(entries_.begin());
}

std::shared_ptr<const StoredResponse> ResponseStore::find(const std::string& id) {
  const std::lock_guard lock(mutex_);
  const auto found = places_.find(id);
  if (found == places_.end()) return nullptr;
  entries_.splice(entries_.end(), entries_, found->second);
  return found->second->second;
}

bool ResponseStore::erase(const std::string& id) {
  const std::lock_guard lock(mutex_);
  const auto found = places_.find(id);
  if (found == places_.end()) return false;
  drop(found->second);
  return true;
}

void ResponseStore::drop(Entries::iterator entry) {
  bytes_ -= bytes_of(*entry->second);
  places_.erase(entry->first);
  entries_.erase(entry);
}

}  // namespace pd::server
