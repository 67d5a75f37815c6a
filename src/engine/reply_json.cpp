#include "engine/reply_json.h"

#include <nlohmann/json.hpp>

namespace pd {
namespace {

// From the first start to the last end of the spans that count, or zeros if none does.
std::pair<double, double> extent(const Answer& answer,
                                 const std::function<bool(const Span&)>& counts) {
  std::optional<Interval> all;
  for (const Span& span : answer.outcome.spans) {
    if (!counts(span)) continue;
    if (!all) all = span.time;
    all = {std::min(all->begin, span.time.begin), std::max(all->end, span.time.end)};
  }
  if (!all) return {};
  return {milliseconds(all->begin - answer.submitted), milliseconds(all->end - answer.submitted)};
}

Reply::End end_of(Finish finish) {
  if (finish == Finish::kStop) return Reply::End::kStop;
  return finish == Finish::kLength ? Reply::End::kLength : Reply::End::kCancelled;
}

}  // namespace

const char* name_of(Reply::End end) {
  return end == Reply::End::kStop ? "stop" : end == Reply::End::kLength ? "length" : "cancelled";
}

const char* name_of(Finish finish) {
  return finish == Finish::kFailed ? "failed" : name_of(end_of(finish));
}

Reply make_reply(const Answer& answer, const Engine& engine) {
  const Outcome& outcome = answer.outcome;
  const auto [first_kv_ms, last_kv_ms] =
      extent(answer, [](const Span& span) { return span.kv_bytes > 0; });
  Reply reply = {.end = end_of(outcome.finish),
                 .decode_device = engine.decode_device(),
                 .notes = outcome.notes,
                 .timings = {outcome.prefill_ms, outcome.handoff_ms, first_kv_ms, last_kv_ms,
                             outcome.kv_bytes, answer.ttft_ms, outcome.predicted_ms,
                             answer.decode_tok_s, outcome.drafted, outcome.accepted},
                 .fallbacks = static_cast<int>(outcome.notes.size())};
  for (const OutputToken& token : answer.tokens) {
    reply.output_ids.push_back(token.id);
    if (token.top.empty()) continue;
    std::vector<Reply::Logprob>& top = reply.top_logprobs.emplace_back();
    for (const auto [id, logprob] : token.top) top.push_back({id, logprob});
  }
  for (const PlanPart& part : outcome.plan) {
    const auto [start_ms, end_ms] = extent(answer, [&](const Span& span) {
      return span.kv_bytes == 0 && span.device == part.device &&
             span.tokens.begin < part.tokens.end && span.tokens.end > part.tokens.begin;
    });
    reply.plan.push_back({part.device, part.tokens.begin, part.tokens.end, start_ms, end_ms});
  }
  return reply;
}

std::string plan_text(const std::vector<PlanPart>& plan) {
  std::string text;
  for (const auto& [device, tokens] : plan) {
    text += fmt::format("{}{} on {}", text.empty() ? "" : ", ", tokens.size(), device);
  }
  return text;
}

OrderedJson plan_json(const std::vector<PlanPart>& plan) {
  OrderedJson parts = OrderedJson::array();
  for (const auto& [device, tokens] : plan) {
    parts.push_back({{"device", device}, {"start", tokens.begin}, {"end", tokens.end}});
  }
  return parts;
}

void add_plan_and_timings(OrderedJson& json, const Reply& reply) {
  const Reply::Timings& timings = reply.timings;
  std::vector<PlanPart> plan;
  OrderedJson timeline = OrderedJson::array();
  for (const Reply::Part& part : reply.plan) {
    plan.push_back({part.device, {part.start, part.end}});
    timeline.push_back({{"start_ms", part.start_ms}, {"end_ms", part.end_ms}});
  }
  json["plan"] = plan_json(plan);
  json["timeline"] = timeline;
  json["decode_device"] = reply.decode_device;
  json["notes"] = reply.notes;
  json["timings"] = {{"prefill_ms", timings.prefill_ms},
                     {"handoff_ms", timings.handoff_ms},
                     {"transfer_start_ms", timings.transfer_start_ms},
                     {"transfer_end_ms", timings.transfer_end_ms},
                     {"kv_bytes", timings.kv_bytes},
                     {"ttft_ms", timings.ttft_ms},
                     {"predicted_ms", timings.predicted_ms},
                     {"decode_tok_s", timings.decode_tok_s},
                     {"drafted", timings.drafted},
                     {"accepted", timings.accepted}};
}

OrderedJson reply_json(const Reply& reply) {
  OrderedJson json = {{"text", reply.text},
                      {"prompt_ids", reply.prompt_ids},
                      {"output_ids", reply.output_ids},
                      {"finish_reason", name_of(reply.end)}};
  json["reasoning"] = reply.reasoning;
  json["content"] = reply.content;
  for (const std::vector<Reply::Logprob>& likeliest : reply.top_logprobs) {
    OrderedJson& top = json["top_logprobs"].emplace_back(OrderedJson::array());
    for (const auto [id, logprob] : likeliest) top.push_back({{"id", id}, {"logprob", logprob}});
  }
  json["seed"] = reply.seed;
  add_plan_and_timings(json, reply);
  return json;
}

}  // namespace pd
