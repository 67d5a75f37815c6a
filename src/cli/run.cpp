#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/core_ml_meter.h"
#include "cli/prompt.h"
#include "cli/report.h"

namespace pd::cli {

int run_command(const Arguments& arguments, Console& console) {
  const std::string text = read_prompt(arguments.prompt);
  const auto start = Clock::now();
  EngineOptions engine_options = arguments.engine;
  CoreMlMeter meter(engine_options);
  Engine engine(engine_options);
  meter.take();  // what loading ran
  TextOptions options = {.stops = arguments.answer.stops};
  if (engine.text().has_tokenizer() || !options.stops.empty())
    options.tokenizer = &engine.text().tokenizer();
  const double load_ms = milliseconds(Clock::now() - start);

  Prompt prompt = encode_prompt(text, arguments.prompt, engine.text(), console);
  options.continues_text = prompt.is_raw;
  if (!arguments.json) options.on_text = [&](std::string_view piece) { console.print(piece); };
  const Request request = make_request(engine, arguments, std::move(prompt.ids));
  const Answer answer = engine.start(request)->wait(options);

  if (arguments.json) {
    print_json(answer_json(answer, request, engine, load_ms), console);
  } else if (!options.tokenizer) {
    for (const OutputToken& token : answer.tokens) {
      console.print((&token == &answer.tokens.front() ? "" : ",") + std::to_string(token.id));
    }
  }
  console.end_line();
  if (const PrefillStatistics calls = meter.take(); calls.calls > 0) {
    console.info(
        fmt::format("{:8} {} calls{} of {:.1f} ms each, {} tokens of padding, largest activation "
                    "{:.0f} of f16's 65504",
                    engine.prefill_device(), calls.calls,
                    engine.prefill_device().starts_with("ane-sim") ? " to the simulator" : "",
                    calls.call_ms / calls.calls, calls.padded_tokens, calls.largest_activation));
  }
  report_answer(answer, request, engine, console);
  return 0;
}

}  // namespace pd::cli
