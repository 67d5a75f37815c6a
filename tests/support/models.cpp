#include "support/models.h"

#include <algorithm>

#include "backends/reference/reference.h"
#include "base/error.h"
#include "device/compare.h"
#include "support/support.h"

namespace pd::test {

std::vector<const char*> all_families() {
  std::vector<const char*> all(kFamilies.begin(), kFamilies.end());
  all.insert(all.end(), kFeatureFamilies.begin(), kFeatureFamilies.end());
  return all;
}

std::shared_ptr<Model> family_model(const std::string& name) {
  const std::filesystem::path folder = fixture("families/" + name);
  return std::const_pointer_cast<Model>(load_model(folder, read_config(folder), {.random = true}));
}

std::vector<Token> random_tokens(std::uint64_t seed, int count, int vocab) {
  std::vector<Token> tokens(count);
  for (int i = 0; i < count; ++i) tokens[i] = static_cast<Token>(random_bits(seed, i) % vocab);
  return tokens;
}

ItemResult run_item(Runner& runner, Range layers, Item item) {
  Step step = {layers};
  step.items.push_back(std::move(item));
  runner.submit(std::move(step));
  return runner.collect().front();
}

Positions every_page(int length) {
  Positions all;
  for (int end = kPageTokens; end <= length; end += kPageTokens) all.insert(end);
  return all;
}

Truth::Truth(const std::shared_ptr<const Model>& model, const std::vector<Token>& tokens)
    : model_(model), tokens_(tokens), runner_(make_reference_backend()->load(model, {})) {
  const std::shared_ptr<Runner>& runner = runner_;
  const int length = static_cast<int>(tokens.size());
  const int vocab = model->spec.vocab;
  runner->open(1, std::nullopt);
  if (model->spec.state_bytes() == 0) runner->set_checkpoints(1, every_page(length));
  for (int start = 0; start < length; start += runner->capacity().step_outputs) {
    const int count = std::min(length - start, runner->capacity().step_outputs);
    const auto first = tokens.begin() + start;
    const ItemResult result = run_item(*runner, {0, model->spec.layer_count()},
                                       {.seq = 1,
                                        .start = start,
                                        .tokens = {first, first + count},
                                        .outputs = count,
                                        .want_logits = true});
    if (!result.ok()) throw Error(result.error);
    for (auto row = result.logits.begin(); row != result.logits.end(); row += vocab) {
      logits.emplace_back(row, row + vocab);
    }
  }
  kv = kv_at(*runner, 1, length);
}

std::vector<KvSlab> Truth::kv_before(int position) const {
  if (runner_->resumable(1, position) == position) return kv_at(*runner_, 1, position);
  return Truth(model_, {tokens_.begin(), tokens_.begin() + position}).kv;
}

}  // namespace pd::test
