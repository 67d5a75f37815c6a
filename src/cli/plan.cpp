#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/report.h"
#include "engine/account.h"
#include "engine/team.h"
#include "planner/gain.h"

namespace pd::cli {
namespace {

// One way to answer. Its times are NaN if a device has not been measured.
struct Row {
  std::string prefill;
  std::vector<PlanPart> parts;
  double first_ms = 0;
  double total_ms = 0;
  std::string obstacle;
};

// What one set of flags gives.
struct Outlook {
  planner::Situation situation;
  planner::Choice choice;
  std::vector<Row> rows;  // [choice.options]; in the first, the decoder reads alone
  Placement decoder;
  bool shares_threads = false;

  const Row& chosen() const { return rows[choice.chosen]; }
  int threads() const { return situation.devices.front().host_threads; }
};

// The devices are let go before it returns, so that two outlooks need no more memory than one.
Outlook outlook_for(const std::shared_ptr<const Model>& model, const EngineOptions& options,
                    const PlanArguments& asked, bool afresh) {
  const Team team(model, options, afresh ? Team::Measure::kAfresh : Team::Measure::kAlways);
  Outlook outlook = {.situation = team.situation(asked.prompt_tokens),
                     .decoder = team.placements().devices.front(),
                     .shares_threads = team.shares_threads()};
  std::vector<planner::Device>& devices = outlook.situation.devices;
  devices.front().held = asked.cached;
  outlook.choice = planner::choose(outlook.situation);
  const double answer_ms =
      (asked.output_tokens - 1) *
      planner::speed_alone(devices.front(), asked.cached, asked.prompt_tokens, asked.output_tokens)
          .token_ms;
  for (const planner::Plan& plan : outlook.choice.options) {
    Row& row = outlook.rows.emplace_back(Row{.prefill = planner::name_of(plan, outlook.situation),
                                             .first_ms = plan.first_token_ms,
                                             .obstacle = plan.obstacle});
    if (asked.cached > 0) row.parts.push_back({kCache, {0, asked.cached}});
    for (const auto [index, tokens] : plan.shares) {
      row.parts.push_back({devices[index].name, tokens});
      if (!devices[index].measured) row.first_ms = NAN;
    }
    row.total_ms = row.first_ms + answer_ms;
  }
  return outlook;
}

std::string threads_text(int threads) {
  return fmt::format("{} thread{}", threads, threads == 1 ? "" : "s");
}

std::string row_text(const Row& row, bool chosen, const std::string& label) {
  const auto shown = [](double ms) { return std::isnan(ms) ? "?" : fmt::format("{:.1f}", ms); };
  return fmt::format("{} {:>14}  {:>10}  {}: {}{}\n", chosen ? '*' : ' ', shown(row.first_ms),
                     shown(row.total_ms), label, plan_text(row.parts),
                     row.obstacle.empty() ? "" : " (" + row.obstacle + ")");
}

OrderedJson row_json(const Row& row) {
  return {{"prefill", row.prefill},
          {"plan", plan_json(row.parts)},
          {"ttft_ms", row.first_ms},
          {"total_ms", row.total_ms},
          {"obstacle", row.obstacle}};
}

std::string decoder_text(const Outlook& outlook) {
  const int threads = outlook.threads();
  return outlook.decoder.name + (threads > 0 ? " with " + threads_text(threads) : "");
}

std::string against_no_flags(const Row& chosen, const Row& plain) {
  if (std::isnan(chosen.first_ms) || std::isnan(plain.first_ms)) return "";
  const auto when = [](double ms, double plain_ms) -> std::string {
    if (std::abs(ms - plain_ms) < 0.03 * plain_ms) return "at about the same time";
    return fmt::format("{:.1f} ms {}", std::abs(ms - plain_ms), ms > plain_ms ? "later" : "sooner");
  };
  const bool slower = chosen.total_ms > 1.03 * plain.total_ms;
  const bool late = chosen.first_ms > 1.03 * plain.first_ms;
  return fmt::format("{}its first token comes {}, and its last {}.\n",
                     slower && late ? "That is slower than no flags: " : "Against no flags, ",
                     when(chosen.first_ms, plain.first_ms), when(chosen.total_ms, plain.total_ms));
}

OrderedJson device_json(const planner::Device& device) {
  const planner::Rates& rates = device.rates;
  OrderedJson json = {
      {"name", device.name}, {"measured", device.measured}, {"threads", device.host_threads}};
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
  const EngineOptions& engine = arguments.engine;
  const std::shared_ptr<const Model> model = OpenModel(engine).model;
  Outlook named = outlook_for(model, engine, asked, asked.remeasure);
  check_prompt_length(asked.prompt_tokens, named.situation.devices.front().capacity.context);
  const bool flagged = engine.prefill != "auto" || engine.decode != "auto" || !engine.peers.empty();
  const bool same_decoder = engine.decode == "auto" && !named.shares_threads;
  const Outlook plain = flagged ? outlook_for(model, without_device_flags(engine), asked,
                                              asked.remeasure && !same_decoder)
                                : named;

  // Without a split the decoder would have all the threads, so its share's time would mislead.
  const bool same_device = named.decoder.same_device(plain.decoder);
  const bool regains_threads = same_device && named.shares_threads && named.choice.chosen != 0;
  if (regains_threads) {
    named.rows.front().first_ms = plain.rows.front().first_ms;
    named.rows.front().total_ms = plain.rows.front().total_ms;
  }

  if (!arguments.json) {
    std::string table = fmt::format("  {:>14}  {:>10}  prefill, with decode on {}\n",
                                    "first token ms", "total ms", decoder_text(named));
    const bool is_first_row = same_device && plain.choice.chosen == 0 && named.choice.chosen != 0;
    if (flagged) {
      table += row_text(plain.chosen(), false,
                        fmt::format("no flags (decode on {})", decoder_text(plain)));
    }
    for (std::size_t i = flagged && is_first_row ? 1 : 0; i < named.rows.size(); ++i) {
      table += row_text(named.rows[i], i == named.choice.chosen, named.rows[i].prefill);
    }
    console.print(fmt::format("{}{} is chosen: {}.\n{}", table, named.chosen().prefill,
                              named.choice.why,
                              flagged ? against_no_flags(named.chosen(), plain.chosen()) : ""));
    return 0;
  }
  OrderedJson options = OrderedJson::array();
  for (const Row& row : named.rows) {
    const bool regained = regains_threads && options.empty();
    options.emplace_back(row_json(row))["decode_threads"] = (regained ? plain : named).threads();
  }
  OrderedJson no_flags = row_json(plain.chosen());
  no_flags["decode_threads"] = plain.threads();
  no_flags["decode_device"] = plain.decoder.name;
  OrderedJson devices = OrderedJson::array();
  for (const planner::Device& device : named.situation.devices)
    devices.push_back(device_json(device));
  print_json({{"chosen", named.chosen().prefill},
              {"why", named.choice.why},
              {"decode_device", named.decoder.name},
              {"options", options},
              {"no_flags", no_flags},
              {"devices", devices}},
             console);
  return 0;
}

}  // namespace pd::cli
