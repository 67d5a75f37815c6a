#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/report.h"
#include "conversation/responder.h"
#include "engine/measure.h"

namespace pd::cli {
namespace {

// How many keys the tokens at `positions` look at, times a width, summed over the layers.
double keys_seen(const ModelSpec& spec, Range positions,
                 int (*width)(const ModelSpec&, int layer)) {
  double total = 0;
  for (int layer = 0; layer < spec.layer_count(); ++layer) {
    double keys = 0;
    for (int at = positions.begin; at < positions.end; ++at)
      keys += at + 1 - spec.first_visible(layer, at);
    total += keys * width(spec, layer);
  }
  return total;
}

int bytes_read(const ModelSpec& spec, int layer) {
  const auto* attention = std::get_if<AttentionSpec>(&spec.layers[layer].mixer);
  const int owner = attention ? attention->kv_from.value_or(layer) : layer;
  return static_cast<int>(Retention(spec).layers()[owner].position_bytes);
}

int width_computed(const ModelSpec& spec, int layer) { return spec.attention_work(layer); }

OrderedJson measure_row(Engine& engine, const Arguments& arguments, int length) {
  const BenchArguments& bench = arguments.bench;
  const Model& model = engine.model();
  const ModelSpec& spec = model.spec;
  const auto [ttft_ms, decode_tok_s, outcome] =
      measure(engine, {length, bench.output_tokens, bench.batch, bench.cached,
                       sampling_of(arguments.generate, {}), bench.repeat});
  if (!outcome.notes.empty()) fail("the run cannot be timed: {}", outcome.notes.front());

  const int midway = length + bench.output_tokens / 2;
  const double bytes_per_token = static_cast<double>(model.bytes_per_token()) / bench.batch +
                                 keys_seen(spec, {midway, midway + 1}, bytes_read) +
                                 2.0 * static_cast<double>(spec.state_bytes());
  const double flops =
      2.0 * static_cast<double>(spec.active_parameters()) * (length - bench.cached) +
      4 * keys_seen(spec, {bench.cached, length}, width_computed);
  return {{"prefill", engine.prefill_device()},
          {"decode", engine.decode_device()},
          {"weights", model.type_name()},
          {"prompt_tokens", length},
          {"cached_tokens", bench.cached},
          {"output_tokens", bench.output_tokens},
          {"batch", bench.batch},
          {"plan", plan_json(outcome.plan)},
          {"ttft_ms", ttft_ms},
          {"prefill_tok_s", 1e3 * length * bench.batch / ttft_ms},
          {"decode_tok_s", decode_tok_s},
          {"drafted", outcome.drafted},
          {"accepted", outcome.accepted},
          {"decode_gb_s", decode_tok_s * bytes_per_token / 1e9},
          {"prefill_tflop_s", flops * bench.batch / ttft_ms / 1e9},
          {"peak_rss_mb", static_cast<double>(peak_resident_memory()) / (1 << 20)}};
}

}  // namespace

int bench_command(const Arguments& arguments, Console& console) {
  const BenchArguments& bench = arguments.bench;
  const int shortest = std::ranges::min(bench.prompt_lengths);
  if (bench.cached >= shortest) {
    fail<UsageError>("--cached {} leaves nothing of a {}-token prompt; lower it or raise -p",
                     bench.cached, shortest);
  }
  Engine engine(std::make_shared<OpenModel>(arguments.engine, false), arguments.engine);

  if (!arguments.json) {
    console.print(fmt::format("prefill on {}, decode on {}, {} weights, {} tokens out, batch {}\n",
                              engine.prefill_device(), engine.decode_device(),
                              engine.model().type_name(), bench.output_tokens, bench.batch));
    console.print(
        "prompt  first token ms  prefill tok/s  TFLOP/s  decode tok/s     GB/s  peak MiB\n");
  }
  OrderedJson results = OrderedJson::array();
  for (const int length : bench.prompt_lengths) {
    const OrderedJson& row = results.emplace_back(measure_row(engine, arguments, length));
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
