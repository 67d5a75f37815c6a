// Prints, as JSON, what a model's prediction head makes of each token after the first, and then of
// the last token once more with the head's own hidden state, as for a second guess.

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "engine/devices.h"
#include "support/models.h"

namespace pd {
namespace {

void print_logits(const char* path, const char* device, std::vector<Token> tokens) {
  const auto model =
      load_model(path, read_config(path), {.prediction_head = WeightOptions::Head::kWanted});
  const auto head = prediction_head_of(model);
  if (!head) fail("this model has no prediction head");
  const Placement placement = place({.decode = device}, *model).devices.front();
  const auto target = placement.load(model);
  const auto drafter = placement.load(head);
  const auto run = [](Runner& runner, const Model& which, Item item) {
    if (item.start == 0) runner.open(0, std::nullopt);
    item.outputs = item.size();
    item.want_logits = item.want_hidden = true;
    ItemResult result = test::run_item(runner, {0, which.spec.layer_count()}, std::move(item));
    if (!result.ok()) throw Error(result.error);
    return result;
  };

  const ItemResult drawn = run(*target, *model, {.tokens = {tokens.begin(), tokens.end() - 1}});
  tokens.erase(tokens.begin());
  ItemResult first = run(*drafter, *head, {.tokens = tokens, .hidden = drawn.hidden});
  const ItemResult second =
      run(*drafter, *head,
          {.start = static_cast<int>(tokens.size()),
           .tokens = {tokens.back()},
           .hidden = {first.hidden.end() - model->spec.hidden, first.hidden.end()}});
  first.logits.insert(first.logits.end(), second.logits.begin(), second.logits.end());
  fmt::print("{}\n", nlohmann::json(first.logits).dump());
}

}  // namespace
}  // namespace pd

int main(int argc, char** argv) {
  try {
    if (argc != 4) pd::fail("usage: prediction_head MODEL DEVICE [IDS]");
    pd::print_logits(argv[1], argv[2],
                     nlohmann::json::parse(argv[3]).get<std::vector<pd::Token>>());
  } catch (const pd::Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
