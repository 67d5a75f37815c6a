#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/prompt.h"
#include "cli/report.h"

namespace pd::cli {

int run_command(const Arguments& arguments, Console& console) {
  const std::string text = read_prompt(arguments.prompt);
  const auto start = Clock::now();
  Engine engine(arguments.engine);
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
  report_answer(answer, request, engine, console);
  return 0;
}

}  // namespace pd::cli
