#include "server/kv_service.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "backends/remote/identity.h"
#include "backends/remote/wire.h"
#include "server/api_error.h"
#include "server/request.h"

namespace pd::server {

using namespace std::chrono_literals;
using remote::FrameKind;

// One prompt's KV on its way out. Dropping it cancels the work and returns its share of the budget.
struct KvService::Transfer {
  std::shared_ptr<void> reservation;
  std::vector<Token> tokens;
  std::string cache_salt;
  Positions stops;
  std::shared_ptr<Channel<KvSlab>> slabs = std::make_shared<Channel<KvSlab>>();
  std::unique_ptr<Generation> generation;  // none if no KV is wanted
};

namespace {

constexpr std::size_t kMaxCheckpoints = 256;

// Where the reader of `length` positions from `from` on is to be able to go on from.
Positions stops_for(const Positions& checkpoints, int from, int length) {
  Positions stops(checkpoints.upper_bound(from), checkpoints.end());
  stops.insert(length);
  return stops;
}

// Writes one response's frames.
class Sender {
 public:
  struct Terms {
    int from = 0;
    bool q8 = false;
    std::chrono::milliseconds wait_frame_interval;
    std::function<bool()> abandoned;
    Positions stops;
  };

  Sender(const Terms& terms, std::span<const Token> tokens, const Retention& retention,
         const HttpWrite& write)
      : terms_(terms),
        retention_(retention),
        write_(write),
        length_(static_cast<int>(tokens.size())),
        prompt_(remote::prompt_hash(tokens)),
        sent_(retention.layers().size(), terms.from) {}

  bool send(FrameKind kind, std::string_view text = {}) {
    last_frame_ = Clock::now();
    return write_(remote::text_frame(kind, text, prompt_));
  }

  bool send_start(const std::shared_future<std::string>& greeting) {
    const auto interval = std::min<std::chrono::milliseconds>(terms_.wait_frame_interval, 250ms);
    while (greeting.wait_for(interval) == std::future_status::timeout) {
      if (terms_.abandoned() || !send(FrameKind::kWait)) return false;
    }
    return send(FrameKind::kStart, greeting.get());
  }

  // Sends all KV, and the end frame once the request has ended well. Gives nothing if the reader
  // has left. Throws Error.
  std::optional<Answer> send_all(Channel<KvSlab>& slabs, Generation& generation,
                                 std::atomic<std::uint64_t>& counter) {
    const HttpWrite counted = [&](std::string_view frame) {
      counter += frame.size();
      last_frame_ = Clock::now();
      return write_(frame);
    };
    std::optional<Answer> answer;
    while (!answer || !complete()) {
      if (terms_.abandoned()) return std::nullopt;
      if (const std::optional<KvSlab> slab = slabs.pop_within(complete() ? 0ms : 5ms)) {
        if (!send_needed(*slab, counted)) return std::nullopt;
        continue;
      }
      if (answer) fail("some KV was lost");
      answer = generation.poll({}, complete() ? 5ms : 0ms);
      if (Clock::now() - last_frame_ > terms_.wait_frame_interval && !send(FrameKind::kWait))
        return std::nullopt;
    }
    // What a device sent before it failed cannot be trusted.
    const Outcome& outcome = answer->outcome;
    if (!outcome.notes.empty()) throw Error(outcome.notes.front());
    const Json report = {{"cached", outcome.cached_tokens()}, {"read_ms", outcome.prefill_ms}};
    return send(FrameKind::kEnd, report.dump()) ? answer : std::nullopt;
  }

 private:
  bool complete() const { return std::ranges::min(sent_) == length_; }

  // Positions come twice if the request had to be recomputed. States and windows also come for the
  // worker's own checkpoints, and for those that a reader might have asked for.
  bool send_needed(const KvSlab& slab, const HttpWrite& write) {
    int& sent = sent_[slab.layer];
    if (slab.tokens.begin > sent) fail("some KV was lost");
    if (slab.tokens.end <= sent) return true;
    for (const KvSlab& part :
         retention_.outline(slab.layer, {sent, slab.tokens.end}, terms_.stops)) {
      const bool is_there = part.width > 0
                                ? slab.width > 0
                                : slab.state_size > 0 && part.tokens.end == slab.tokens.end;
      if (!part.is_blank() && !is_there) fail("some KV was lost");
      const KvSlab& source = part.is_blank() ? part : slab;
      if (!remote::write_kv_frames(source, part.tokens, terms_.q8, prompt_, write)) return false;
    }
    sent = slab.tokens.end;
    return true;
  }

  const Terms& terms_;
  const Retention& retention_;
  const HttpWrite& write_;
  int length_;
  std::uint64_t prompt_;
  std::vector<int> sent_;  // [layers]
  Clock::time_point last_frame_;
};

}  // namespace

KvService::KvService(const Model& model, int context, int host_threads, Start start,
                     const HoldLimits& limits)
    : model_(model),
      retention_(model.spec),
      context_(context),
      host_threads_(host_threads),
      start_(std::move(start)),
      budget_(limits.bytes.value_or(available_memory() / 4)),
      hold_time_(limits.time),
      engine_id_(random_id(24)),
      sweeper_([this] { expire(); }) {}

KvService::~KvService() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  sweeper_.join();
}

void KvService::expire() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    const auto now = Clock::now();
    std::erase_if(held_, [&](const auto& entry) { return entry.second.expiry <= now; });
    // What comes during the wait expires after it.
    auto next = now + hold_time_;
    for (const auto& [handle, held] : held_) next = std::min(next, held.expiry);
    changed_.wait_until(lock, next);
  }
}

std::shared_ptr<KvService::Transfer> KvService::begin(std::vector<Token> tokens,
                                                      std::string cache_salt, int from,
                                                      const Positions& checkpoints, bool by_layer) {
  auto transfer = std::make_shared<Transfer>();
  transfer->tokens = std::move(tokens);
  transfer->cache_salt = std::move(cache_salt);
  if (from == transfer->tokens.size()) return transfer;
  check_prompt_length(transfer->tokens.size(), context_);
  transfer->stops = stops_for(checkpoints, from, static_cast<int>(transfer->tokens.size()));
  const std::size_t bytes = retention_.slab_bytes(transfer->stops, from);
  const std::size_t total = held_bytes_ += bytes;
  transfer->reservation = {nullptr, [this, bytes](void*) { held_bytes_ -= bytes; }};
  if (total > budget_) {
    fail<Busy>("the worker has no room for {} more KV within its --hold-bytes of {}",
               format_bytes(bytes), format_bytes(budget_));
  }
  transfer->generation =
      start_({.prompt = transfer->tokens,
              .max_tokens = 1,
              .keep_kv = true,
              .cache_salt = transfer->cache_salt,
              .checkpoint_hints = {checkpoints.rbegin(), checkpoints.rend()},
              .tee = [slabs = transfer->slabs](KvSlab slab) { slabs->push(std::move(slab)); },
              .tee_from = from,
              .tee_stops = transfer->stops,
              .by_layer = by_layer});
  return transfer;
}

std::string KvService::hold(std::vector<Token> tokens, std::string cache_salt,
                            const Positions& checkpoints) {
  std::shared_ptr<Transfer> transfer =
      begin(std::move(tokens), std::move(cache_salt), 0, checkpoints, false);
  std::string handle = random_id(24);
  const std::lock_guard lock(mutex_);
  held_[handle] = {std::move(transfer), Clock::now() + hold_time_};
  return handle;
}

std::shared_ptr<KvService::Transfer> KvService::claim(const std::string& handle) {
  const std::lock_guard lock(mutex_);
  auto found = held_.extract(handle);
  return found ? std::move(found.mapped().transfer) : nullptr;
}

// Describing the model reads all its weights, so it is done once, and only if a stranger asks.
std::shared_future<std::string> KvService::greeting(const std::string& known_engine_id) {
  const auto make = [this](bool with_model) {
    Json greeting = {{"engine_id", engine_id_},
                     {"context", context_},
                     {"machine", remote::machine_id()},
                     {"host_threads", host_threads_}};
    if (with_model) greeting["model"] = remote::describe_model(model_);
    return greeting.dump();
  };
  if (known_engine_id == engine_id_) return std::async(std::launch::deferred, make, false);
  const std::lock_guard lock(mutex_);
  if (!full_greeting_.valid()) full_greeting_ = std::async(std::launch::async, make, true);
  return full_greeting_;
}

HttpResponse KvService::pull(const Field& body, std::function<bool()> abandoned,
                             std::shared_ptr<LogEntry> log) {
  if (const auto version = body["protocol"].integer(0, INT_MAX); version != remote::kProtocol) {
    throw ApiError(
        409,
        fmt::format("the worker speaks protocol version {}, not {}; upgrade the older side",
                    remote::kProtocol, version),
        "protocol");
  }
  std::vector<Token> tokens = body["tokens"].tokens();
  Sender::Terms terms = {
      body["from"].integer_or(0, 0, static_cast<int>(tokens.size())), body["q8"].flag_or(false),
      std::chrono::milliseconds(body["wait_frame_ms"].integer_or(1000, 1, INT_MAX)),
      std::move(abandoned)};
  const int length = static_cast<int>(tokens.size());
  Positions checkpoints;
  for (const Field& one : body["checkpoints"].elements(kMaxCheckpoints)) {
    checkpoints.insert(static_cast<int>(one.integer(0, length)));
  }
  terms.stops = stops_for(checkpoints, terms.from, length);
  std::string cache_salt = read_cache_salt(body);
  if (log && tokens.empty()) log->set_routine();  // a greeting
  auto start = greeting(body["known_engine_id"] ? body["known_engine_id"].text() : "");

  // A handle only saves time. Without a good one, the work begins now.
  std::shared_ptr<Transfer> transfer = body["handle"] ? claim(body["handle"].text()) : nullptr;
  const auto is_served = [&](int stop) { return retention_.latest(transfer->stops, stop) == stop; };
  if (!transfer || transfer->tokens != tokens || transfer->cache_salt != cache_salt ||
      !std::ranges::all_of(terms.stops, is_served)) {
    transfer.reset();
    transfer = begin(std::move(tokens), std::move(cache_salt), terms.from, checkpoints,
                     body["by_layer"].flag_or(false));
  }
  auto stream = [this, transfer, log = std::move(log), terms = std::move(terms),
                 start = std::move(start)](const HttpWrite& write) {
    Sender sender(terms, transfer->tokens, retention_, write);
    if (!sender.send_start(start)) return;
    try {
      if (!transfer->generation) {
        sender.send(FrameKind::kEnd);
        return;
      }
      const auto answer = sender.send_all(*transfer->slabs, *transfer->generation, sent_bytes_);
      if (!log) return;
      if (!answer) return log->add("cancelled");
      log->add(fmt::format("KV of {} tokens ({} cached)", transfer->tokens.size() - terms.from,
                           answer->outcome.cached_tokens()));
      log->add_prefill(*answer);
    } catch (const Error& error) {
      if (log) log->add(fmt::format("failed: {}", error.what()));
      sender.send(FrameKind::kError, error.what());
    }
  };
  return {.content_type = "application/vnd.pd-engine.kv", .stream = std::move(stream)};
}

}  // namespace pd::server
