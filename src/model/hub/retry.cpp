#include "model/hub/retry.h"

#include <algorithm>
#include <thread>

#include "model/hub/http.h"

namespace pd::hub {
namespace {

using std::chrono::seconds;

constexpr int kTries = 8;  // 48 seconds' worth, by default
constexpr int kTriesUnreachable = 4;
constexpr int kMaxDoublings = 5;
constexpr seconds kQuietWait{4};  // A longer one is announced.

}  // namespace

void retry(const HubSettings& settings, const std::function<void()>& action,
           const std::function<void()>& waiting) {
  seconds asked_in_all{};
  for (int tries = 1;; ++tries) {
    std::chrono::milliseconds wait =
        settings.retry_delay * (1 << std::min(tries - 1, kMaxDoublings));
    try {
      return action();
    } catch (const UnreachableError&) {
      if (tries >= kTriesUnreachable) throw;
    } catch (const TransientError& error) {
      asked_in_all += error.asked_wait();
      if (tries >= kTries || asked_in_all > settings.max_wait) throw;
      wait = std::max<std::chrono::milliseconds>(wait, error.asked_wait());
      if (wait >= kQuietWait) {
        const std::string_view message = error.what();  // "cause; remedy"
        settings.warn(fmt::format("{}; trying again in {} s", message.substr(0, message.find("; ")),
                                  std::chrono::ceil<seconds>(wait).count()));
      }
    }
    for (; wait > seconds(1); wait -= seconds(1)) {
      std::this_thread::sleep_for(seconds(1));
      waiting();
    }
    std::this_thread::sleep_for(wait);
  }
}

}  // namespace pd::hub
