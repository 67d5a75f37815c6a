#include "cli/report.h"

#include <unistd.h>

#include <fmt/format.h>

#include <nlohmann/json.hpp>

namespace pd::cli {

std::string count_text(std::size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

GenerateOptions shown_on(Console& console, GenerateOptions options, bool json) {
  if (!json) options.on_text = [&console](std::string_view piece) { console.print(piece); };
  const std::chrono::seconds pause(::isatty(STDERR_FILENO) ? 1 : 5);
  const auto start = Clock::now();
  options.on_prefill = [&console, pause, start, last = start](int done, int total) mutable {
    if (Clock::now() - last < pause) return;
    last = Clock::now();
    console.show_status(fmt::format("reading the prompt: {} of {} tokens, {:.0f} s", done, total,
                                    milliseconds(last - start) / 1e3));
  };
  return options;
}

void report_reply(const Reply& reply, const GenerateOptions& options, int context,
                  Console& console) {
  for (const std::string& note : reply.notes) console.warn(note);
  const int count = static_cast<int>(reply.output_ids.size());
  if (count == 0) return;
  if (reply.end == Reply::End::kLength && count != options.max_tokens) {
    console.warn(
        fmt::format("the answer was cut off where the context of {} tokens ends", context));
  }

  // After a handoff, prefill's time leaves the decoder's part out.
  const Reply::Timings& timings = reply.timings;
  std::vector<PlanPart> plan;
  int computed = 0;
  int handed = 0;
  for (const Reply::Part& part : reply.plan) {
    plan.push_back({part.device, {part.start, part.end}});
    if (part.device != kCache && (timings.handoff_ms == 0 || &part != &reply.plan.back()))
      computed += part.end - part.start;
    if (part.device != kCache && part.device != reply.decode_device)
      handed += part.end - part.start;
  }
  console.info(fmt::format("prefill  {} tokens ({}) in {:.1f} ms, {:.1f} tok/s",
                           reply.prompt_ids.size(), plan_text(plan), timings.prefill_ms,
                           1e3 * computed / timings.prefill_ms));
  if (timings.kv_bytes > 0 && reply.fallbacks > 0) {
    console.info(fmt::format(
        "handoff  broke off; {} of KV had crossed, and {} kept", format_bytes(timings.kv_bytes),
        handed == 0 ? "none of it was" : fmt::format("that of {} tokens was", handed)));
  } else if (timings.kv_bytes > 0) {
    console.info(fmt::format("handoff  {} of KV, landed {:.1f} ms after prefill",
                             format_bytes(timings.kv_bytes), timings.handoff_ms));
  }
  console.info(
      fmt::format("decode   {} on {}, the first after {:.1f} ms{}", count_text(count, "token"),
                  reply.decode_device, timings.ttft_ms,
                  count == 1 ? "" : fmt::format(", then {:.1f} tok/s", timings.decode_tok_s)));
  if (timings.drafted > 0) {
    console.info(fmt::format("drafts   {} drafted, {} kept", count_text(timings.drafted, "token"),
                             timings.accepted));
  }
}

OrderedJson answer_json(const Reply& reply, double load_ms) {
  OrderedJson json = reply_json(reply);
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
