#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/core_ml_meter.h"
#include "cli/input.h"
#include "cli/prompt.h"
#include "cli/report.h"
#include "cli/split_report.h"
#include "conversation/responder.h"

namespace pd::cli {

int run_command(const Arguments& arguments, Console& console) {
  std::string text = read_prompt(arguments.prompt, Piped::kRead, console);
  const auto start = Clock::now();
  EngineOptions engine_options = arguments.engine;
  CoreMlMeter meter(engine_options);
  const auto open = std::make_shared<OpenModel>(engine_options);
  Prompter prompter(open->text, open->config.generation.eos);
  Prompt prompt = make_prompt(std::move(text), arguments.prompt, prompter,
                              {open->config.spec, engine_options}, console);
  engine_options.only_prompt = std::max(static_cast<int>(prompt.ids.size()), 1);
  // Unless another process's prompt follows, none is worth a checkpoint.
  if (engine_options.cache_dir.empty()) engine_options.limits.cache_bytes = 0;
  Responder responder(open, std::move(prompter), engine_options);
  meter.take();  // what loading ran
  const double load_ms = milliseconds(Clock::now() - start);

  const GenerateOptions options = shown_on(console, arguments.generate, arguments.json);
  const Reply reply = responder.reply(std::move(prompt), options);
  if (arguments.json) {
    print_json(answer_json(reply, load_ms), console);
  } else if (!open->text.has_tokenizer()) {
    console.print(fmt::format("{}", fmt::join(reply.output_ids, ",")));
  }
  console.end_line();
  if (const PrefillStatistics calls = meter.take(); calls.calls > 0) {
    const bool simulated = arguments.engine.prefill.find("ane-sim") != std::string::npos;
    console.info(fmt::format(
        "{:8} {} calls{} of {:.1f} ms each, {} tokens of padding, largest activation {:.0f} of "
        "32768",
        simulated ? "ane-sim" : "ane", calls.calls, simulated ? " to the simulator" : "",
        calls.call_ms / calls.calls, calls.padded_tokens, calls.largest_activation));
  }
  report_reply(reply, options, responder.context().tokens(), console);
  SplitReport().add(reply, responder.engine(), console);
  return 0;
}

}  // namespace pd::cli
