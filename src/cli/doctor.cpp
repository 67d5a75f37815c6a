// One report on the machine: its devices, whether each pair of them is right and how fast it is,
// and whether the Neural Engine reads a prompt sooner than the GPU.

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "backends/coreml/ane/energy.h"
#include "base/error.h"
#include "cli/commands.h"
#include "cli/core_ml_meter.h"
#include "cli/report.h"
#include "device/compare.h"
#include "engine/devices.h"
#include "engine/measure.h"

namespace pd::cli {
namespace {

constexpr const char* kStockModel = "HuggingFaceTB/SmolLM2-135M-Instruct";
constexpr int kAnswerTokens = 17;
constexpr int kRepeat = 3;
constexpr int kLongestImitated = 128;  // longer prompts take minutes there, and say nothing
constexpr double kWellPlaced = 0.9;    // of the cost, on the Neural Engine

class Doctor {
 public:
  Doctor(const Arguments& arguments, Console& console)
      : console_(console), json_(arguments.json), options_(arguments.engine), meter_(options_) {
    if (!options_.weights.type && options_.weights.bits == 0) options_.weights.type = DType::kF16;
    options_.on_placement = [this](const AnePlacement& placement) { placement_ = placement; };
  }

  // Returns how many checks failed.
  int examine() {
    check_device_names(options_);
    describe();
    if (open_model()) {
      report_["pairs"] = OrderedJson::array();
      if (options_.prefill == "auto") drop_unfit_neural_device();
      if (neural_ == "ane") find_working_packages();
      for (const std::string& decode : decoders_) {
        for (const std::string& prefill : readers_) check_pair(prefill, decode);
      }
      if (!neural_.empty()) attempt(report_["comparison"], [&] { compare_prefill(); });
    }
    if (json_) print_json(report_, console_);
    return failures_;
  }

 private:
  template <class... Args>
  void say(fmt::format_string<Args...> format, Args&&... args) {
    if (!json_) console_.print(fmt::format(format, std::forward<Args>(args)...));
  }

  // A fault is a finding, and the report goes on.
  void attempt(OrderedJson& entry, const std::function<void()>& check) {
    try {
      check();
    } catch (const Error& error) {
      entry["error"] = error.what();
      say("FAILED: {}\n", error.what());
      ++failures_;
    }
  }

  EngineOptions on(const std::string& prefill, const std::string& decode) const {
    EngineOptions options = options_;
    options.prefill = prefill;
    options.decode = decode;
    return options;
  }

  void describe() {
    const std::vector<DeviceInfo> devices = list_devices();
    report_ = {{"version", version()},
               {"machine", describe_machine()},
               {"devices", devices_json(devices)}};
    say("pd-engine {} on {}\n\n{}", version(), describe_machine(), devices_table(devices));

    for (const DeviceInfo& device : devices) {
      if (!device.available || device.name == "reference") continue;
      if (!device.name.starts_with("ane")) {
        decoders_.push_back(device.name);
      } else if (neural_.empty()) {  // the simulator only where there is no Neural Engine
        neural_ = device.name;
        imitated_ = neural_ != "ane" || ane_is_imitated();
      }
    }
    readers_ = decoders_;
    readers_.push_back(neural_);
    if (options_.decode != "auto") decoders_ = {options_.decode};
    if (options_.prefill != "auto") {
      readers_ = {options_.prefill};
      neural_ = options_.prefill.starts_with("ane") ? options_.prefill : "";
      imitated_ |= neural_.starts_with("ane-sim");
    }
  }

  // False if no model was named and the stock one cannot be had.
  bool open_model() {
    const bool named = !options_.model.empty();
    if (!named) options_.model = kStockModel;
    try {
      open_ = std::make_shared<OpenModel>(options_);
    } catch (const Error& error) {
      if (named) throw;
      report_["skipped"] = error.what();
      say("\nNo device was tried, for want of a model: {}\n", error.what());
      return false;
    }
    report_["model"] = options_.model;
    report_["weights"] = open_->model->type_name();
    say("\n{}, with {} weights\n", options_.model, open_->model->type_name());
    verifier_.emplace(*open_, options_);
    return true;
  }

  // Core ML has only some families, and lacking one is no fault of the machine.
  void drop_unfit_neural_device() {
    try {
      place(on(neural_, "reference"), *open_->model);
    } catch (const Error& error) {
      report_["not_tried"] = error.what();
      say("Not tried: {}\n", error.what());
      std::erase(readers_, std::exchange(neural_, ""));
    }
  }

  // Apple's compiler may refuse a graph or keep it off the Neural Engine, and take another. Leaves
  // the faster of the two attention layouts in options_, or else the first other one that works.
  void find_working_packages() {
    const ExportOptions asked = options_.core_ml.shape;
    std::vector layouts(2, asked);
    using enum ExportOptions::Attention;
    layouts[1].attention = asked.attention == kGrouped ? kHeadByHead : kGrouped;
    if (asked.layers_per_package != 1) layouts.emplace_back(asked).layers_per_package = 1;
    if (asked.macos == 0 && asked.weights < ExportOptions::Weights::kPalette8)
      layouts.emplace_back(asked).macos = 14;

    say("\n== Core ML placement\n");
    std::optional<double> best_ms;
    ExportOptions best = asked;
    for (std::size_t i = 0; i < layouts.size() && (i < 2 || !best_ms); ++i) {
      const std::optional<double> call_ms = try_packages(layouts[i]);
      if (!call_ms || (best_ms && *best_ms <= *call_ms)) continue;
      best_ms = call_ms;
      best = layouts[i];
    }
    options_.core_ml.shape = best;
  }

  // The time of a call, if they load and are not known to leave the Neural Engine.
  std::optional<double> try_packages(const ExportOptions& shape) {
    options_.core_ml.shape = shape;
    std::string flags = shape.attention == ExportOptions::Attention::kGrouped
                            ? "--attention grouped"
                            : "--attention head";
    if (shape.layers_per_package > 0)
      flags += fmt::format(" --layers-per-package {}", shape.layers_per_package);
    if (shape.macos > 0) flags += fmt::format(" --macos {}", shape.macos);
    OrderedJson& entry = report_["placement"].emplace_back(OrderedJson{{"flags", flags}});
    say("{}: ", flags);
    placement_.reset();
    PrefillStatistics calls;
    attempt(entry, [&] {
      const auto runner = place(on("ane", "cpu"), *open_->model).devices[1].load(open_->model);
      for (const SeqId seq : {1, 2}) {  // the first is a warm-up
        meter_.take();
        runner->open(seq, std::nullopt);
        run_alone(*runner, open_->model->spec.layer_count(), {.seq = seq, .tokens = {0}});
      }
      calls = meter_.take();
    });
    if (entry.contains("error") || !placement_) return std::nullopt;
    const double call_ms = calls.call_ms / calls.calls;
    entry.update({{"summary", placement_->summary()},
                  {"neural_engine", placement_->neural_engine},
                  {"call_ms", call_ms},
                  {"first_load_ms", placement_->first_load_ms},
                  {"load_ms", placement_->load_ms}});
    say("{}\n  {:.2f} ms a call; loading took {:.1f} s with compiling, and {:.1f} s now\n",
        placement_->summary(), call_ms, placement_->first_load_ms / 1e3, placement_->load_ms / 1e3);
    const bool placed = !placement_->unknown.empty() || placement_->neural_engine >= kWellPlaced ||
                        environment(kAneUnitsVariable) == "cpu";
    return placed ? std::optional(call_ms) : std::nullopt;
  }

  struct Reading {
    int length = 0;
    Timing timing;
    std::optional<Joules> energy;  // for one prompt
  };

  Reading read_prompts(Engine& engine, int length) {
    energy_.take();
    Reading reading = {length, measure(engine, {.prompt_tokens = length, .repeat = kRepeat}),
                       energy_.take()};
    if (std::optional<Joules>& all = reading.energy) {  // the warm-up's too
      for (double* part : {&all->neural_engine, &all->gpu, &all->cpu}) *part /= kRepeat + 1;
    }
    return reading;
  }

  static OrderedJson energy_json(const std::optional<Joules>& energy) {
    if (!energy) return nullptr;
    return {{"neural_engine", energy->neural_engine}, {"gpu", energy->gpu}, {"cpu", energy->cpu}};
  }

  void check_pair(const std::string& prefill, const std::string& decode) {
    say("\n== prefill on {}, decode on {}\n", prefill, decode);
    OrderedJson& entry =
        report_["pairs"].emplace_back(OrderedJson{{"prefill", prefill}, {"decode", decode}});
    attempt(entry, [&] {
      const Verdict verdict = verifier_->check(on(prefill, decode));
      entry["verify"] = verdict_json(verdict);
      say("{}", verdict_table(verdict));
      failures_ += verdict.passed() ? 0 : 1;

      Engine engine(open_, on(prefill, decode));
      const int length = std::min(64, engine.context() / 2);
      const Timing timing = measure(
          engine,
          {.prompt_tokens = length, .output_tokens = std::min(kAnswerTokens, length), .repeat = 1});
      entry["bench"] = {{"plan", plan_json(timing.outcome.plan)},
                        {"notes", timing.outcome.notes},
                        {"ttft_ms", timing.ttft_ms},
                        {"decode_tok_s", timing.decode_tok_s}};
      say("{}: first token after {:.1f} ms, then {:.1f} tok/s\n", plan_text(timing.outcome.plan),
          timing.ttft_ms, timing.decode_tok_s);
      for (const std::string& note : timing.outcome.notes) say("{}\n", note);
    });
  }

  // The wait for the first token, with the prompt read by the Neural Engine or by the GPU alone.
  void compare_prefill() {
    const std::string gpu = std::ranges::count(decoders_, "mlx") > 0 ? "mlx" : decoders_.front();
    OrderedJson& comparison = report_["comparison"] = {{"prefill", neural_}, {"against", gpu}};
    say("\n== first token with prefill on {}, against {} alone (medians of {})\n", neural_, gpu,
        kRepeat);
    std::vector<Reading> alone;  // one engine at a time, to spare memory
    {
      Engine engine(open_, on(gpu, gpu));
      for (const int length : {10, 64, 128, 512}) {
        if (length > engine.context() || (imitated_ && length > kLongestImitated)) break;
        alone.push_back(read_prompts(engine, length));
      }
      const int answer = std::clamp(engine.context() - 1, 1, kAnswerTokens);
      comparison["decode_tok_s"] =
          measure(engine, {.output_tokens = answer, .repeat = kRepeat}).decode_tok_s;
    }

    Engine engine(open_, on(neural_, gpu));
    say("tokens  {:>10}  {:>10}   ratio  calls  padding  ms a call  plan\n", neural_ + " ms",
        gpu + " ms");
    std::vector<int> sooner;
    bool fell_back = false;
    std::string energies;
    for (const Reading& against : alone) {
      meter_.take();
      const auto [length, timing, energy] = read_prompts(engine, against.length);
      const double gpu_ms = against.timing.ttft_ms;
      const PrefillStatistics all = meter_.take();  // the warm-up's too
      const int calls = all.calls / (kRepeat + 1);
      const int padding = all.padded_tokens / (kRepeat + 1);
      const double call_ms = all.call_ms / std::max(all.calls, 1);
      const double ratio = timing.ttft_ms / gpu_ms;
      comparison["rows"].push_back({{"prompt_tokens", length},
                                    {"ttft_ms", timing.ttft_ms},
                                    {"against_ttft_ms", gpu_ms},
                                    {"ratio", ratio},
                                    {"calls", calls},
                                    {"padded_tokens", padding},
                                    {"call_ms", call_ms},
                                    {"largest_activation", all.largest_activation},
                                    {"joules", energy_json(energy)},
                                    {"against_joules", energy_json(against.energy)},
                                    {"plan", plan_json(timing.outcome.plan)},
                                    {"notes", timing.outcome.notes}});
      if (energy && against.energy) {
        energies += fmt::format("{:6}  {:10.3f}  {:10.3f}  {:.3f} on the Neural Engine\n", length,
                                energy->total(), against.energy->total(), energy->neural_engine);
      }
      say("{:6}  {:10.1f}  {:10.1f}  {:6.2f}  {:5}  {:7}  {:9.2f}  {}\n", length, timing.ttft_ms,
          gpu_ms, ratio, calls, padding, call_ms, plan_text(timing.outcome.plan));
      for (const std::string& note : timing.outcome.notes) say("        {}\n", note);
      fell_back |= !timing.outcome.notes.empty();
      if (ratio < 1) sooner.push_back(length);
    }

    say("{}", energies.empty()
                  ? "This system reports no energy.\n"
                  : "The whole chip's energy for each prompt, in joules:\n" + energies);

    const std::string verdict =
        imitated_ ? "this was a simulator on the CPU, so the times say nothing of the Neural Engine"
        : fell_back ? "the Neural Engine's work had to be done again, so the times are not its own"
        : sooner.empty()
            ? fmt::format("{} alone is sooner at every length", gpu)
            : fmt::format("the Neural Engine is sooner at {} tokens", fmt::join(sooner, ", "));
    comparison["verdict"] = verdict;
    say("decode on {}: {:.1f} tok/s\nVerdict: {}.\n", gpu, comparison["decode_tok_s"].get<double>(),
        verdict);
  }

  Console& console_;
  bool json_;
  EngineOptions options_;
  CoreMlMeter meter_;
  EnergyMeter energy_{environment(kAneRuntimeVariable)};
  std::optional<AnePlacement> placement_;  // of the last load

  std::vector<std::string> readers_;
  std::vector<std::string> decoders_;
  std::string neural_;     // "ane", "ane-sim", or "" if another prefill device was named
  bool imitated_ = false;  // by the simulator or a stand-in
  std::shared_ptr<OpenModel> open_;
  std::optional<Verifier> verifier_;

  OrderedJson report_;
  int failures_ = 0;
};

}  // namespace

int doctor_command(const Arguments& arguments, Console& console) {
  const int failures = Doctor(arguments, console).examine();
  if (failures > 0) fail("{} of the checks failed; the report says which", failures);
  return 0;
}

}  // namespace pd::cli
