// The commands that look at something without answering: tokenize, verify and devices.

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "cli/commands.h"
#include "cli/input.h"
#include "cli/prompt.h"
#include "cli/report.h"
#include "engine/devices.h"
#include "engine/tokenizer_check.h"
#include "engine/verify.h"

namespace pd::cli {

int tokenize_command(const Arguments& arguments, Console& console) {
  std::string text = read_exact_text(arguments.prompt, console);
  const EngineOptions& options = arguments.engine;
  ModelText model(find_model(options.model, ModelFiles::kTokenizer, options.hub(),
                             options.on_download, tokenizer_check()),
                  options);
  std::vector<Token> ids;
  if (arguments.tokenize.chat) {
    constexpr std::string_view kSource = "the conversation";
    const Prompter prompter(model);
    const MarkedText prompt =
        prompter.render(parse_ordered_json(decode_text(text, kSource), kSource));
    ids = prompter.encode_chat(prompt).ids;
    text = prompt.text();
  } else {
    ids = model.tokenizer().encode(text, !arguments.tokenize.no_special);
  }
  if (arguments.json) {
    print_json({{"ids", ids}, {"text", text}}, console);
  } else {
    console.print(fmt::format("{}\n", fmt::join(ids, ",")));
  }
  warn_of_unread_input(arguments.prompt, console);
  return 0;
}

int verify_command(const Arguments& arguments, Console& console) {
  const PromptArguments& prompt = arguments.prompt;
  const bool given = prompt.text || !prompt.files.empty() || !prompt.ids.empty();
  const std::string text = given ? read_prompt(prompt, Piped::kOnlyIfNamed, console) : "";
  OpenModel open(arguments.engine);
  std::optional<std::vector<Token>> ids;
  if (given) {
    ids = make_prompt(text, prompt, Prompter(open.text), {open.config.spec, arguments.engine},
                      console)
              .ids;
  }
  const Verdict verdict = Verifier(open, arguments.engine, ids).check(arguments.engine);
  if (arguments.json) {
    print_json(verdict_json(verdict), console);
  } else {
    console.print(verdict_table(verdict));
  }
  warn_of_unread_input(prompt, console);
  if (verdict.passed()) return 0;
  if (const ExportOptions& shape = arguments.engine.core_ml.shape;
      shape.weights != ExportOptions::Weights::kF16 && verdict.prefill.starts_with("ane")) {
    fail(
        "with its weights rounded to {}, {} disagrees with reference beyond tolerance; "
        "--ane-weights f16 does not round them",
        shape.weights_name(), verdict.prefill);
  }
  fail(
      "{} and {} disagree with reference beyond tolerance; {}", verdict.prefill, verdict.decode,
      features_of(open.config.spec).has(Feature::kExperts)
          ? "rounding may have tipped a choice of experts, so report this if other prompts fail too"
          : "use another device and report this");
}

int devices_command(const Arguments& arguments, Console& console) {
  const std::vector<DeviceInfo> devices = list_devices();
  if (arguments.json) {
    print_json({{"devices", devices_json(devices)}}, console);
  } else {
    console.print(devices_table(devices));
  }
  return 0;
}

}  // namespace pd::cli
