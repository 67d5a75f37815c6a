#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/report.h"

namespace pd::cli {
namespace {

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

// Seeded tokens. All prompts share their first `shared` tokens; the rest follow `variant`.
std::vector<Token> make_prompt(const ModelSpec& spec, int length, int shared, int variant) {
  std::vector<Token> prompt(length);
  for (int i = 0; i < length; ++i) {
    prompt[i] = static_cast<Token>(random_bits(i < shared ? 0 : variant + 1, i) % spec.vocab);
  }
  return prompt;
}

// How many keys the tokens at `positions` look at, summed over the layers.
double keys_seen(const ModelSpec& spec, Range positions) {
  double keys = 0;
  for (int layer = 0; layer < spec.layers; ++layer) {
    for (int at = positions.begin; at < positions.end; ++at)
      keys += at + 1 - spec.first_visible(layer, at);
  }
  return keys;
}

struct Timing {
  double ttft_ms = 0;       // until every sequence has its first token
  double decode_tok_s = 0;  // the tokens that came after that, over the time they took
};

Timing time_batch(Engine& engine, std::vector<Request> requests) {
  std::vector<std::unique_ptr<Generation>> running;
  running.reserve(requests.size());
  for (Request& request : requests) running.push_back(engine.start(std::move(request)));
  std::vector<Answer> answers;
  Clock::time_point all_started;
  Clock::time_point all_done;
  for (const auto& generation : running) {
    const Answer& answer = answers.emplace_back(generation->wait({}));
    if (!answer.outcome.notes.empty())
      fail("the run cannot be timed: {}", answer.outcome.notes.front());
    all_started = std::max(all_started, answer.tokens.front().time);
    all_done = std::max(all_done, answer.tokens.back().time);
  }
  double later = 0;
  for (const Answer& answer : answers) {
    later += static_cast<double>(std::ranges::count_if(
        answer.tokens, [&](const OutputToken& token) { return token.time > all_started; }));
  }
  return {milliseconds(all_started - answers.front().submitted),
          later > 0 ? 1e3 * later / milliseconds(all_done - all_started) : 0};
}

OrderedJson measure(Engine& engine, const Arguments& arguments, int length) {
  const BenchArguments& bench = arguments.bench;
  const Model& model = engine.model();
  const ModelSpec& spec = model.spec;
  std::vector<double> ttfts;
  std::vector<double> rates;
  for (int run = 0; run <= bench.repeat; ++run) {
    std::vector<Request> requests;
    requests.reserve(bench.batch);
    for (int i = 0; i < bench.batch; ++i) {
      requests.push_back({.prompt = make_prompt(spec, length, bench.cached, run * bench.batch + i),
                          .max_tokens = bench.output_tokens,
                          .sampling = arguments.sampling.applied_to({})});
    }
    const Timing timing = time_batch(engine, std::move(requests));
    if (run == 0) continue;  // the warm-up
    ttfts.push_back(timing.ttft_ms);
    rates.push_back(timing.decode_tok_s);
  }

  const double ttft_ms = median(ttfts);
  const double decode_tok_s = median(rates);
  const int midway = length + bench.output_tokens / 2;
  const double bytes_per_token =
      static_cast<double>(model.bytes_per_token()) / bench.batch +
      keys_seen(spec, {midway, midway + 1}) * 2 * spec.kv_dim() * size_of(DType::kF16);
  const double flops =
      2.0 * static_cast<double>(spec.layer_parameters()) * (length - bench.cached) +
      4 * keys_seen(spec, {bench.cached, length}) * spec.q_dim();
  return {{"prefill", engine.prefill_device()},
          {"decode", engine.decode_device()},
          {"weights", name_of(model.type())},
          {"prompt_tokens", length},
          {"cached_tokens", bench.cached},
          {"output_tokens", bench.output_tokens},
          {"batch", bench.batch},
          {"ttft_ms", ttft_ms},
          {"prefill_tok_s", 1e3 * length * bench.batch / ttft_ms},
          {"decode_tok_s", decode_tok_s},
          {"decode_gb_s", decode_tok_s * bytes_per_token / 1e9},
          {"prefill_tflop_s", flops * bench.batch / ttft_ms / 1e9},
          {"peak_rss_mb", static_cast<double>(peak_resident_memory()) / (1 << 20)}};
}

}  // namespace

int bench_command(const Arguments& arguments, Console& console) {
  const BenchArguments& bench = arguments.bench;
  const auto [shortest, longest] = std::ranges::minmax(bench.prompt_lengths);
  if (bench.cached >= shortest) {
    fail<UsageError>("--cached {} leaves nothing of a {}-token prompt; lower it or raise -p",
                     bench.cached, shortest);
  }
  Engine engine(arguments.engine);
  check_prompt_length(longest, engine.context());
  if (bench.output_tokens > std::max(engine.context() - longest, 1)) {
    fail("{} tokens in and {} out do not fit a context of {}; lower -p or -n, or raise --context",
         longest, bench.output_tokens, engine.context());
  }
  if (bench.cached > 0) {
    const std::vector<Token> prefix =
        make_prompt(engine.model().spec, bench.cached, bench.cached, 0);
    engine.start({.prompt = prefix, .max_tokens = 1, .keep_kv = true})->wait({});
  }

  if (!arguments.json) {
    console.print(fmt::format("prefill on {}, decode on {}, {} weights, {} tokens out, batch {}\n",
                              engine.prefill_device(), engine.decode_device(),
                              name_of(engine.model().type()), bench.output_tokens, bench.batch));
    console.print(
        "prompt  first token ms  prefill tok/s  TFLOP/s  decode tok/s     GB/s  peak MiB\n");
  }
  OrderedJson results = OrderedJson::array();
  for (const int length : bench.prompt_lengths) {
    const OrderedJson& row = results.emplace_back(measure(engine, arguments, length));
    const auto number = [&](const char* key) { return row[key].get<double>(); };
    if (arguments.json) continue;
    console.print(fmt::format("{:6}  {:14.2f}  {:13.1f}  {:7.3f}  {:12.1f}  {:7.1f}  {:8.0f}\n",
                              length, number("ttft_ms"), number("prefill_tok_s"),
                              number("prefill_tflop_s"), number("decode_tok_s"),
                              number("decode_gb_s"), number("peak_rss_mb")));
  }
  if (arguments.json) print_json({{"results", results}}, console);
  return 0;
}

}  // namespace pd::cli
