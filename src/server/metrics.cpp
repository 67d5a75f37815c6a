#include "server/metrics.h"

#include <fmt/format.h>

#include "backends/remote/peer.h"
#include "engine/reply_json.h"
#include "server/kv_service.h"

namespace pd::server {
namespace {

std::string heading(const char* name, const char* type, const char* help) {
  return fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name, help, type);
}

std::string single(const char* name, const char* type, const char* help, double value) {
  return heading(name, type, help) + fmt::format("{} {}\n", name, value);
}

}  // namespace

SchedulerLoad load_of(const std::vector<ModelLease>& models) {
  SchedulerLoad all;
  for (const ModelLease& model : models) {
    const SchedulerLoad load = model->engine().load();
    all.running += load.running;
    all.waiting += load.waiting;
    all.kv_bytes += load.kv_bytes;
    all.used_kv_bytes += load.used_kv_bytes;
    all.cache_bytes += load.cache_bytes;
    all.computed_tokens += load.computed_tokens;
  }
  return all;
}

void Metrics::Histogram::add(double seconds) {
  for (std::size_t i = 0; i < kBounds.size(); ++i) at_most[i] += seconds <= kBounds[i];
  ++count;
  sum += seconds;
}

std::string Metrics::Histogram::text(const char* name, const char* help) const {
  std::string lines = heading(name, "histogram", help);
  for (std::size_t i = 0; i < kBounds.size(); ++i) {
    lines += fmt::format("{}_bucket{{le=\"{}\"}} {}\n", name, kBounds[i], at_most[i]);
  }
  return lines + fmt::format("{0}_bucket{{le=\"+Inf\"}} {1}\n{0}_count {1}\n{0}_sum {2}\n", name,
                             count, sum);
}

void Metrics::count(const Answer& answer) {
  const Outcome& outcome = answer.outcome;
  const std::lock_guard lock(mutex_);
  ++answers_[outcome.finish];
  if (!outcome.plan.empty()) prompt_tokens_ += outcome.plan.back().tokens.end;
  cached_tokens_ += outcome.cached_tokens();
  output_tokens_ += answer.tokens.size();
  fallbacks_ += outcome.notes.size();
  handoff_bytes_ += outcome.kv_bytes;
  if (!answer.tokens.empty()) first_token_.add(answer.ttft_ms / 1e3);
  if (answer.tokens.size() > 1) later_tokens_.add(1 / answer.decode_tok_s);
}

void Metrics::count(Finish finish) {
  const std::lock_guard lock(mutex_);
  ++answers_[finish];
}

void Metrics::count_response(int status) {
  const std::lock_guard lock(mutex_);
  ++responses_[status];
}

std::string Metrics::text(const std::vector<ModelLease>& models, const KvService* service) const {
  const SchedulerLoad load = load_of(models);
  std::string lines;
  const auto gauge = [&](const char* name, const char* help, double value) {
    lines += single(name, "gauge", help, value);
  };
  const auto counter = [&](const char* name, const char* help, std::uint64_t value) {
    lines += single(name, "counter", help, static_cast<double>(value));
  };
  // Routers look for these three by vLLM's names. What the cache holds can be had back at any time.
  gauge("vllm:num_requests_running", "Answers under way.", load.running);
  gauge("vllm:num_requests_waiting", "Answers in the queue.", load.waiting);
  gauge("vllm:kv_cache_usage_perc", "Share of KV memory in use beyond the cache, from 0 to 1.",
        1.0 * (load.used_kv_bytes - std::min(load.used_kv_bytes, load.cache_bytes)) /
            std::max<std::size_t>(load.kv_bytes, 1));
  gauge("pd_kv_capacity_bytes", "KV memory of the decode device.", load.kv_bytes);
  gauge("pd_kv_used_bytes", "KV memory in use, with the cache.", load.used_kv_bytes);
  gauge("pd_kv_cache_bytes", "KV of finished answers, and all checkpoints, as if none were shared.",
        load.cache_bytes);
  counter("pd_computed_tokens_total", "Positions that devices have run.", load.computed_tokens);

  gauge("pd_kv_held_bytes", "KV set aside for other machines.",
        service ? service->held_bytes() : 0);
  counter("pd_kv_sent_bytes_total", "KV frames sent to other machines.",
          service ? service->sent_bytes() : 0);
  std::uint64_t received = 0;
  int usable = 0;
  for (const ModelLease& model : models) {
    for (const NamedPeer& named : model->engine().peers()) {
      received += named.peer->received_bytes();
      usable += named.peer->status().trouble.empty();
    }
  }
  gauge("pd_models_loaded", "Models that are in memory.", static_cast<double>(models.size()));
  counter("pd_kv_received_bytes_total", "KV frames received from other machines.", received);
  gauge("pd_peers_up", "Prefill workers that can be used now.", usable);

  const std::lock_guard lock(mutex_);
  counter("pd_prompt_tokens_total", "Prompt tokens of complete answers.", prompt_tokens_);
  counter("pd_cached_tokens_total", "Those of them that were cached.", cached_tokens_);
  counter("pd_output_tokens_total", "Tokens of complete answers.", output_tokens_);
  counter("pd_kv_handoff_bytes_total", "KV that crossed between devices.", handoff_bytes_);
  counter("pd_fallbacks_total", "Times that a prefill device failed.", fallbacks_);
  lines += heading("pd_answers_total", "counter", "Answers, by how they ended.");
  for (const Finish finish :
       {Finish::kStop, Finish::kLength, Finish::kCancelled, Finish::kFailed}) {
    lines += fmt::format("pd_answers_total{{finish=\"{}\"}} {}\n", name_of(finish),
                         answers_.contains(finish) ? answers_.at(finish) : 0);
  }
  lines += heading("pd_http_responses_total", "counter", "Responses, by status.");
  for (const auto [status, total] : responses_) {
    lines += fmt::format("pd_http_responses_total{{code=\"{}\"}} {}\n", status, total);
  }
  lines += first_token_.text("pd_time_to_first_token_seconds", "From arrival to the first token.");
  lines += later_tokens_.text("pd_time_per_output_token_seconds", "Each answer's mean after that.");
  return lines;
}

}  // namespace pd::server
