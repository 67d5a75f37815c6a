#include "engine/account.h"

#include <nlohmann/json.hpp>

namespace pd {

const char* name_of(Finish finish) {
  return finish == Finish::kStop        ? "stop"
         : finish == Finish::kLength    ? "length"
         : finish == Finish::kCancelled ? "cancelled"
                                        : "failed";
}

OrderedJson plan_json(const std::vector<PlanPart>& plan) {
  OrderedJson parts = OrderedJson::array();
  for (const auto& [device, tokens] : plan) {
    parts.push_back({{"device", device}, {"start", tokens.begin}, {"end", tokens.end}});
  }
  return parts;
}

void add_account(OrderedJson& json, const Answer& answer, const Engine& engine) {
  const Outcome& outcome = answer.outcome;
  json["plan"] = plan_json(outcome.plan);
  json["decode_device"] = engine.decode_device();
  json["notes"] = outcome.notes;
  json["timings"] = {{"prefill_ms", outcome.prefill_ms},
                     {"handoff_ms", outcome.handoff_ms},
                     {"kv_bytes", outcome.kv_bytes},
                     {"ttft_ms", answer.ttft_ms},
                     {"decode_tok_s", answer.decode_tok_s}};
}

}  // namespace pd
