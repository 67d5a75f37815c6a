#include <nlohmann/json.hpp>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/report.h"
#include "engine/account.h"
#include "engine/team.h"

namespace pd::cli {
namespace {

planner::Situation situation_for(const Team& team, const PlanArguments& asked) {
  planner::Situation situation = team.situation(asked.prompt_tokens);
  check_prompt_length(asked.prompt_tokens, situation.devices.front().capacity.context);
  situation.devices.front().held = asked.cached;
  return situation;
}

OrderedJson device_json(const planner::Device& device) {
  const planner::Rates& rates = device.rates;
  OrderedJson json = {{"name", device.name}, {"measured", device.measured}};
  if (!device.measured) return json;
  json["step_ms"] = rates.read.step_ms;
  json["token_ms"] = rates.read.token_ms;
  json["position_ms"] = rates.read.position_ms;
  json["chunk"] = device.capacity.chunk;
  json["link_gb_s"] = rates.link_bytes_a_ms / 1e6;  // null if it is unknown
  json["load_ms"] = device.load_ms;
  return json;
}

}  // namespace

int plan_command(const Arguments& arguments, Console& console) {
  const PlanArguments& asked = arguments.plan;
  if (asked.cached >= asked.prompt_tokens) {
    fail<UsageError>("--cached {} leaves nothing of a {}-token prompt; lower it or raise -p",
                     asked.cached, asked.prompt_tokens);
  }
  const Team team(OpenModel(arguments.engine).model, arguments.engine,
                  asked.remeasure ? Team::Measure::kAfresh : Team::Measure::kAlways);
  const planner::Situation situation = situation_for(team, asked);
  const planner::Choice choice = planner::choose(situation);
  const planner::Device& decoder = situation.devices.front();
  const int midway = asked.prompt_tokens + asked.output_tokens / 2;
  const double answer_ms =
      (asked.output_tokens - 1) * decoder.rates.answer.of({midway, midway + 1}, decoder.capacity);

  OrderedJson options = OrderedJson::array();
  std::string table = fmt::format("  {:>14}  {:>10}  prefill, with decode on {}\n",
                                  "first token ms", "total ms", decoder.name);
  for (const planner::Plan& plan : choice.options) {
    std::vector<PlanPart> parts;
    if (asked.cached > 0) parts.push_back({kCache, {0, asked.cached}});
    bool measured = true;
    for (const auto [index, tokens] : plan.shares) {
      parts.push_back({situation.devices[index].name, tokens});
      measured &= situation.devices[index].measured;
    }
    const double first_ms = measured ? plan.first_token_ms : NAN;
    const std::string name = planner::name_of(plan, situation);
    options.push_back({{"prefill", name},
                       {"plan", plan_json(parts)},
                       {"ttft_ms", first_ms},
                       {"total_ms", first_ms + answer_ms},
                       {"obstacle", plan.obstacle}});
    const auto shown = [&](double ms) { return measured ? fmt::format("{:.1f}", ms) : "?"; };
    table += fmt::format("{} {:>14}  {:>10}  {}: {}{}\n", &plan == &choice.plan() ? '*' : ' ',
                         shown(first_ms), shown(first_ms + answer_ms), name, plan_text(parts),
                         plan.obstacle.empty() ? "" : " (" + plan.obstacle + ")");
  }

  const std::string chosen = planner::name_of(choice.plan(), situation);
  if (!arguments.json) {
    console.print(table + fmt::format("{} is chosen: {}.\n", chosen, choice.why));
    return 0;
  }
  OrderedJson devices = OrderedJson::array();
  for (const planner::Device& device : situation.devices) devices.push_back(device_json(device));
  print_json({{"chosen", chosen},
              {"why", choice.why},
              {"decode_device", decoder.name},
              {"options", options},
              {"devices", devices}},
             console);
  return 0;
}

}  // namespace pd::cli
