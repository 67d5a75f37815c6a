#pragma once

#include <chrono>
#include <filesystem>
#include <string>

namespace pd {

// How prefill workers on other machines are used.
struct PeerOptions {
  std::string key;
  bool q8 = false;             // KV is rounded to 8 bits on the wire
  bool allow_coarser = false;  // a worker may have fewer bits a weight than we do
  // A worker is given up after this much silence, or kPatienceFactor times as long without KV.
  std::chrono::milliseconds timeout = std::chrono::seconds(10);
  static constexpr int kPatienceFactor = 12;
  bool may_be_away = false;         // when its runner loads
  std::filesystem::path ca_bundle;  // empty for libcurl's own
};

}  // namespace pd
