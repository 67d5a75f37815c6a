#include "cli/report.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

namespace pd::cli {

std::string plan_text(const std::vector<PlanPart>& plan) {
  std::string text;
  for (const auto& [device, tokens] : plan) {
    text += fmt::format("{}{} on {}", text.empty() ? "" : ", ", tokens.size(), device);
  }
  return text;
}

void report_answer(const Answer& answer, const Request& request, const Engine& engine,
                   Console& console) {
  const Outcome& outcome = answer.outcome;
  for (const std::string& note : outcome.notes) console.warn(note);
  if (answer.tokens.empty()) return;
  const int count = static_cast<int>(answer.tokens.size());
  if (outcome.finish == Finish::kLength && count < request.max_tokens) {
    console.warn(fmt::format("the answer was cut off where the context of {} tokens ends",
                             engine.context()));
  }

  const bool split = outcome.handoff_ms > 0;
  int computed = 0;
  for (const auto& [device, tokens] : outcome.plan) {
    if (split ? device == engine.prefill_device() : device != "cache") computed += tokens.size();
  }
  console.info(fmt::format("prefill  {} tokens ({}) in {:.1f} ms, {:.1f} tok/s",
                           request.prompt.size(), plan_text(outcome.plan), outcome.prefill_ms,
                           1e3 * computed / outcome.prefill_ms));
  if (split) {
    console.info(fmt::format("handoff  {} of KV, landed {:.1f} ms after prefill",
                             format_bytes(outcome.kv_bytes), outcome.handoff_ms));
  }
  console.info(
      fmt::format("decode   {} token{} on {}, the first after {:.1f} ms{}", count,
                  count == 1 ? "" : "s", engine.decode_device(), answer.ttft_ms,
                  count == 1 ? "" : fmt::format(", then {:.1f} tok/s", answer.decode_tok_s)));
}

OrderedJson answer_json(const Answer& answer, const Request& request, const Engine& engine,
                        double load_ms) {
  OrderedJson ids = OrderedJson::array();
  OrderedJson logprobs = OrderedJson::array();
  for (const OutputToken& token : answer.tokens) {
    ids.push_back(token.id);
    OrderedJson& top = logprobs.emplace_back(OrderedJson::array());
    for (const auto [id, logprob] : token.top) top.push_back({{"id", id}, {"logprob", logprob}});
  }

  OrderedJson json = {{"text", answer.text},
                      {"prompt_ids", request.prompt},
                      {"output_ids", ids},
                      {"finish_reason", name_of(answer.outcome.finish)}};
  if (request.logprobs > 0) json["top_logprobs"] = logprobs;
  json["seed"] = request.sampling.seed;
  add_account(json, answer, engine);
  json["timings"]["load_ms"] = load_ms;
  return json;
}

OrderedJson verdict_json(const Verdict& verdict) {
  OrderedJson layers = OrderedJson::array();
  for (const auto [keys, values] : verdict.disagreement.layers) {
    layers.push_back({{"k_error", keys}, {"v_error", values}});
  }
  return {{"passed", verdict.passed()},
          {"prefill", verdict.prefill},
          {"decode", verdict.decode},
          {"prompt_tokens", verdict.prompt_tokens},
          {"layers", layers},
          {"logprob_error", verdict.disagreement.logprob},
          {"same_top_token", verdict.disagreement.same_top_token},
          {"kv_tolerance", Verdict::kKvTolerance},
          {"logprob_tolerance", Verdict::kLogprobTolerance}};
}

std::string verdict_table(const Verdict& verdict) {
  const Disagreement& found = verdict.disagreement;
  std::string table = fmt::format("{} tokens, prefill on {} and decode on {}, against reference\n",
                                  verdict.prompt_tokens, verdict.prefill, verdict.decode);
  table += "layer   K error   V error\n";
  for (std::size_t i = 0; i < found.layers.size(); ++i) {
    table +=
        fmt::format("{:5}  {:8.2e}  {:8.2e}\n", i, found.layers[i].keys, found.layers[i].values);
  }
  return table + fmt::format(
                     "worst KV error {:.2e} (limit {}); top-5 log-probabilities within {:.4f} "
                     "(limit {}); likeliest token {}\n{}\n",
                     found.worst_kv(), Verdict::kKvTolerance, found.logprob,
                     Verdict::kLogprobTolerance, found.same_top_token ? "the same" : "differs",
                     verdict.passed() ? "passed" : "FAILED");
}

OrderedJson devices_json(const std::vector<DeviceInfo>& devices) {
  OrderedJson list = OrderedJson::array();
  for (const DeviceInfo& device : devices) {
    list.push_back(
        {{"name", device.name}, {"available", device.available}, {"detail", device.detail}});
  }
  return list;
}

std::string devices_table(const std::vector<DeviceInfo>& devices) {
  std::string table;
  for (const DeviceInfo& device : devices) {
    table += fmt::format("{:10} {:12} {}\n", device.name,
                         device.available ? "available" : "unavailable", device.detail);
  }
  return table;
}

void print_json(const OrderedJson& document, Console& console) {
  console.print(document.dump(-1, ' ', false, OrderedJson::error_handler_t::replace) + "\n");
}

}  // namespace pd::cli
