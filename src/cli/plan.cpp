#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/report.h"
#include "engine/device_set.h"
#include "engine/reply_json.h"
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
  const DeviceSet device_set(model, options,
                             afresh ? DeviceSet::Measure::kAfresh : DeviceSet::Measure::kAlways);
  Outlook outlook = {.situation = device_set.situation(asked.prompt_tokens),
                     .decoder = device_set.placements().devices.front(),
                     .shares_threads = device_set.shares_threads()};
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

std::string row_text(const Row& row, bool chosen, const std::string& label) {
  const auto shown = [](double ms) { return std::isnan(ms) ? "?" : fmt::format("{:.1f}", ms); };
  return fmt::format("{} {:>14}  {:>10}  {}: {}{}\n", chosen ? '*' : ' ', shown(row.first_ms),
                     shown(row.total_ms), label, plan_text(row.parts),
                     row.obstacle.empty() ? "" : " (" + row.obstacle + ")");
}

OrderedJson row_json(const Row& row, int decode_threads) {
  return {{"prefill", row.prefill},   {"plan", plan_json(row.parts)},
          {"ttft_ms", row.first_ms},  {"total_ms", row.total_ms},
          {"obstacle", row.obstacle}, {"decode_threads", decode_threads}};
}

std::string decoder_text(const Outlook& outlook) {
  const int threads = outlook.threads();
  return outlook.decoder.name + (threads > 0 ? " with " + count_text(threads, "thread") : "");
}

std::string against_no_flags(const Row& chosen, const Row& plain) {
  if (std::isnan(chosen.first_ms) || std::isnan(plain.first_ms)) return "";
  const auto after = [](double ms, double other) { return ms > planner::kEstimateError * other; };
  const auto when = [&](double ms, double plain_ms) -> std::string {
    if (after(ms, plain_ms)) return fmt::format("{:.1f} ms later", ms - plain_ms);
    if (after(plain_ms, ms)) return fmt::format("{:.1f} ms sooner", plain_ms - ms);
    return "at about the same time";
  };
  return fmt::format("{} its first token comes {}, and its last {}.\n",
                     after(chosen.total_ms, plain.total_ms) ? "That is slower than no flags:"
                                                            : "Against no flags,",
                     when(chosen.first_ms, plain.first_ms), when(chosen.total_ms, plain.total_ms));
}

// `named` is what the flags give. A device that they avoid may be unable to run, and then there is
// nothing to compare with.
std::optional<Outlook> without_flags(const std::shared_ptr<const Model>& model,
                                     const Arguments& arguments, const Outlook& named) {
  EngineOptions options = without_device_flags(arguments.engine);
  const bool same_choice = arguments.engine.decode == "auto";
  if (same_choice) options.warn = [](const std::string&) {};  // it has been said
  const bool just_measured = same_choice && !named.shares_threads;
  try {
    return outlook_for(model, options, arguments.plan, arguments.plan.remeasure && !just_measured);
  } catch (const Error& error) {
    arguments.engine.warn(fmt::format("cannot compare with no flags: {}", error.what()));
    return std::nullopt;
  }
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

// Whether `plain` has the truth about the first row. Without a split the decoder would have all the
// threads, so the time that it takes with its share is no plan's.
bool replaces_first_row(const Outlook& named, const std::optional<Outlook>& plain) {
  return plain && named.decoder.same_device(plain->decoder) && named.choice.chosen != 0;
}

std::string outlook_text(const Outlook& named, const std::optional<Outlook>& plain) {
  std::string text = fmt::format("  {:>14}  {:>10}  prefill, with decode on {}\n", "first token ms",
                                 "total ms", decoder_text(named));
  const bool is_plain = plain && named.choice.chosen == 0 && plain->choice.chosen == 0 &&
                        named.decoder.same_device(plain->decoder) && !named.shares_threads;
  if (plain && !is_plain) {
    text += row_text(plain->chosen(), false,
                     fmt::format("no flags (decode on {})", decoder_text(*plain)));
  }
  for (std::size_t i = replaces_first_row(named, plain) ? 1 : 0; i < named.rows.size(); ++i) {
    text += row_text(named.rows[i], i == named.choice.chosen, named.rows[i].prefill);
  }
  text += fmt::format("{} is chosen: {}.\n", named.chosen().prefill, named.choice.why);
  if (is_plain) return text + "No flags would give the same.\n";
  return plain ? text + against_no_flags(named.chosen(), plain->chosen()) : text;
}

OrderedJson outlook_json(const Outlook& named, const std::optional<Outlook>& plain) {
  OrderedJson options = OrderedJson::array();
  for (const Row& row : named.rows) options.push_back(row_json(row, named.threads()));
  if (replaces_first_row(named, plain)) {
    Row alone = named.rows.front();
    alone.first_ms = plain->rows.front().first_ms;
    alone.total_ms = plain->rows.front().total_ms;
    options.front() = row_json(alone, plain->threads());
  }
  OrderedJson no_flags;
  if (plain) {
    no_flags = row_json(plain->chosen(), plain->threads());
    no_flags["decode_device"] = plain->decoder.name;
  }
  OrderedJson devices = OrderedJson::array();
  for (const planner::Device& device : named.situation.devices) {
    devices.push_back(device_json(device));
  }
  return {{"chosen", named.chosen().prefill},
          {"why", named.choice.why},
          {"decode_device", named.decoder.name},
          {"options", options},
          {"no_flags", no_flags},
          {"devices", devices}};
}

void print_holdings(const std::string& name, std::span<const Holding> holdings, bool as_json,
                    Console& console) {
  OrderedJson all = OrderedJson::array();
  std::string text = fmt::format("{:10}  {:>10}  {:>10}  {:>10}  {:>10}\n", "device", "weights",
                                 "KV", "in all", "free");
  for (const auto& [device, what, weight_bytes, kv_bytes, need] : holdings) {
    all.push_back({{"device", device},
                   {"holds", what},
                   {"weight_bytes", weight_bytes},
                   {"kv_bytes", kv_bytes},
                   {"bytes", need.bytes},
                   {"free_bytes", need.free}});
    text += fmt::format("{:10}  {:>10}  {:>10}  {:>10}  {:>10}  {}\n", device,
                        format_bytes(weight_bytes), format_bytes(kv_bytes),
                        format_bytes(need.bytes), format_bytes(need.free), what);
  }
  if (!as_json) {
    return console.print(fmt::format(
        "{}{} is chosen. Nothing was loaded; `pd-engine bench` times it.\n", text, name));
  }
  print_json({{"chosen", name},
              {"why", "the model is spread over those devices"},
              {"decode_device", name},
              {"options", OrderedJson::array()},
              {"no_flags", nullptr},
              {"devices", OrderedJson::array()},
              {"placement", all}},
             console);
}

}  // namespace

int plan_command(const Arguments& arguments, Console& console) {
  const PlanArguments& asked = arguments.plan;
  if (asked.cached >= asked.prompt_tokens) {
    fail<UsageError>("--cached {} leaves nothing of a {}-token prompt; lower it or raise -p",
                     asked.cached, asked.prompt_tokens);
  }
  const EngineOptions& engine = arguments.engine;
  const std::shared_ptr<const Model> model = OpenModel(engine, false).model;
  EngineOptions quiet = engine;
  quiet.warn = [](const std::string&) {};
  const Placements placements = place(quiet, *model);
  const Placement& decoder = placements.devices.front();
  if (const auto holdings = decoder.backend->holdings(*model, decoder.options);
      !holdings.empty() && placements.devices.size() == 1) {
    print_holdings(decoder.name, holdings, arguments.json, console);
    return 0;
  }
  const Outlook named = outlook_for(model, engine, asked, asked.remeasure);
  check_prompt_length(asked.prompt_tokens, named.situation.devices.front().capacity.context);
  const bool flagged = engine.prefill != "auto" || engine.decode != "auto" || !engine.peers.empty();
  const std::optional<Outlook> plain = flagged ? without_flags(model, arguments, named) : named;
  if (arguments.json) {
    print_json(outlook_json(named, plain), console);
  } else {
    console.print(outlook_text(named, flagged ? plain : std::nullopt));
  }
  return 0;
}

}  // namespace pd::cli
