#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>

namespace pd::server {

// As JSON text, so that their size is known.
struct StoredResponse {
  std::string response;
  std::string items;  // an array: all that led to the response, and its output
};

// Keeps responses in memory, and drops those that were used longest ago. Any thread may call it.
class ResponseStore {
 public:
  explicit ResponseStore(std::size_t budget_bytes) : budget_(budget_bytes) {}

  void put(const std::string& id, StoredResponse response);
  std::shared_ptr<const StoredResponse> find(const std::string& id);  // null if it is not there
  bool erase(const std::string& id);

 private:
  using Entries = std::list<std::pair<std::string, std::shared_ptr<const StoredResponse>>>;

  void drop(Entries::iterator entry);

  std::size_t budget_;
  std::mutex mutex_;
  Entries entries_;  // the next to go is the first
  std::map<std::string, Entries::iterator> places_;
  std::size_t bytes_ = 0;
};

}  // namespace pd::server
