#include "cli/report.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

namespace pd::cli {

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
  std::string readers;
  int computed = 0;
  for (const auto& [device, tokens] : outcome.plan) {
    readers += fmt::format("{}{} on {}", readers.empty() ? "" : ", ", tokens.size(), device);
    if (split ? device == engine.prefill_device() : device != "cache") computed += tokens.size();
  }
  console.info(fmt::format("prefill  {} tokens ({}) in {:.1f} ms, {:.1f} tok/s",
                           request.prompt.size(), readers, outcome.prefill_ms,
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
  const Outcome& outcome = answer.outcome;
  OrderedJson ids = OrderedJson::array();
  OrderedJson logprobs = OrderedJson::array();
  for (const OutputToken& token : answer.tokens) {
    ids.push_back(token.id);
    OrderedJson& top = logprobs.emplace_back(OrderedJson::array());
    for (const auto [id, logprob] : token.top) top.push_back({{"id", id}, {"logprob", logprob}});
  }
  OrderedJson plan = OrderedJson::array();
  for (const auto& [device, tokens] : outcome.plan) {
    plan.push_back({{"device", device}, {"start", tokens.begin}, {"end", tokens.end}});
  }

  OrderedJson json = {{"text", answer.text},
                      {"prompt_ids", request.prompt},
                      {"output_ids", ids},
                      {"finish_reason", outcome.finish == Finish::kStop     ? "stop"
                                        : outcome.finish == Finish::kLength ? "length"
                                                                            : "cancelled"}};
  if (request.logprobs > 0) json["top_logprobs"] = logprobs;
  json["plan"] = plan;
  json["decode_device"] = engine.decode_device();
  json["notes"] = outcome.notes;
  json["seed"] = request.sampling.seed;
  json["timings"] = {{"load_ms", load_ms},
                     {"prefill_ms", outcome.prefill_ms},
                     {"handoff_ms", outcome.handoff_ms},
                     {"kv_bytes", outcome.kv_bytes},
                     {"ttft_ms", answer.ttft_ms},
                     {"decode_tok_s", answer.decode_tok_s}};
  return json;
}

void print_json(const OrderedJson& document, Console& console) {
  console.print(document.dump(-1, ' ', false, OrderedJson::error_handler_t::replace) + "\n");
}

}  // namespace pd::cli
