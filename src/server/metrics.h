#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "server/served_model.h"

namespace pd::server {

class KvService;

SchedulerLoad load_of(const std::vector<ModelLease>& models);

// What /metrics reports. Any thread may call it.
class Metrics {
 public:
  void count(const Answer& answer);
  void count(Finish finish);  // of an answer that was dropped
  void count_response(int status);

  // In Prometheus's text format, summed over the models. `service` may be null.
  std::string text(const std::vector<ModelLease>& models, const KvService* service) const;

 private:
  struct Histogram {
    static constexpr std::array kBounds = {0.001, 0.003, 0.01, 0.03, 0.1,  0.3,
                                           1.0,   3.0,   10.0, 30.0, 100.0};
    std::array<std::uint64_t, kBounds.size()> at_most = {};
    std::uint64_t count = 0;
    double sum = 0;

    void add(double seconds);
    std::string text(const char* name, const char* help) const;
  };

  mutable std::mutex mutex_;
  std::map<int, std::uint64_t> responses_;
  std::map<Finish, std::uint64_t> answers_;
  std::uint64_t prompt_tokens_ = 0;
  std::uint64_t cached_tokens_ = 0;
  std::uint64_t output_tokens_ = 0;
  std::uint64_t fallbacks_ = 0;
  std::uint64_t handoff_bytes_ = 0;
  Histogram first_token_;
  Histogram later_tokens_;
};

}  // namespace pd::server
