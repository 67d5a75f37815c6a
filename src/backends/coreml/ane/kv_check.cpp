#include "backends/coreml/ane/kv_check.h"

#include <algorithm>
#include <vector>

#include "backends/coreml/ane/verdict.h"
#include "backends/coreml/layout.h"
#include "base/error.h"
#include "base/random.h"
#include "base/system.h"
#include "device/compare.h"

namespace pd::ane {
namespace {

// Relative errors, for each kind of weights. They are to tell a wrong result from rounding, not to
// measure the rounding.
constexpr std::array kLimits = {0.05, 0.15, 0.15, 0.9};
constexpr int kTokensPastChunk = 9;
constexpr SeqId kSplit = 1;
constexpr SeqId kWhole = 2;

double kv_error(Runner& runner, const Backend& other, const std::shared_ptr<const Model>& model,
                int length) {
  std::vector<Token> prompt(length);
  for (int i = 0; i < length; ++i) {
    prompt[i] = static_cast<Token>(random_bits(0, i) % model->spec.vocab);
  }
  const auto trusted = other.load(model, {.threads = usable_cores(), .context = length});
  const Trace actual = trace_prompt(runner, *trusted, kSplit, model->spec.layer_count(), prompt);
  trusted->close(kSplit);
  return compare(actual,
                 trace_prompt(*trusted, *trusted, kWhole, model->spec.layer_count(), prompt))
      .worst_kv();
}

}  // namespace

void check_kv(Runner& runner, const Backend& other, const std::shared_ptr<const Model>& model,
              const CoreMlOptions& options, const std::filesystem::path& file,
              const std::string& system) {
  std::optional<Verdict> verdict = read_verdict(file, system);
  if (!verdict) {
    const coreml::Layout layout = coreml::make_layout(*model, options.shape);
    const int wanted = std::min(layout.chunk + kTokensPastChunk, layout.context);
    const int length = std::min(wanted, runner.capacity().context);
    double error = 0;
    try {
      error = kv_error(runner, other, model, length);
    } catch (const Error& failure) {
      runner.close(kSplit);
      options.reports.warn(fmt::format("the Neural Engine's KV could not be checked against {}: {}",
                                       other.name(), failure.what()));
      return;
    }
    verdict = {.system = system};
    if (const double limit = kLimits.at(static_cast<std::size_t>(layout.weights)); error > limit) {
      verdict->error = fmt::format(
          "the Neural Engine's KV differs from that of {} by {:.0f}%, and rounding explains "
          "{:.0f}%",
          other.name(), 100 * error, 100 * limit);
    }
    // A shorter prompt has no past, and so does not vouch for later runners.
    if (length == wanted) write_verdict(file, *verdict);
  }
  if (!verdict->error.empty()) {
    fail("{}; use another device or the other attention layout, or delete {} to try again",
         verdict->error, file.string());
  }
}

}  // namespace pd::ane
