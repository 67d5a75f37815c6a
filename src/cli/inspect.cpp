// The commands that look at something without answering: tokenize, verify and devices.

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "cli/commands.h"
#include "cli/prompt.h"
#include "cli/report.h"
#include "engine/devices.h"
#include "engine/verify.h"

namespace pd::cli {
namespace {

// Long enough to cross a KV page, short enough for the reference.
std::vector<Token> stock_prompt(OpenModel& open, int context) {
  constexpr int kLength = 80;
  std::vector<Token> ids;
  if (open.text.has_tokenizer()) {
    ids = open.text.tokenizer().encode(
        "The ferry left the harbour at 6:45, an hour before the fog lifted. On board were twelve "
        "crates of apples, a piano tuner, and a girl who counted the buoys aloud as they passed. "
        "Halfway across, the engine coughed twice and stopped. The captain, who had seen this "
        "before, asked whether anyone had a small screwdriver, and everyone turned to look at the",
        true);
  } else {
    for (int i = 0; i < kLength; ++i)
      ids.push_back(static_cast<Token>(random_bits(1, i) % open.config.spec.vocab));
  }
  ids.resize(std::min<std::size_t>({ids.size(), 2 * kLength, static_cast<std::size_t>(context)}));
  return ids;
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

}  // namespace

int tokenize_command(const Arguments& arguments, Console& console) {
  const std::optional<std::string> file = input_file(arguments.prompt);
  std::string text = file ? read_file(*file) : *arguments.prompt.text;
  const EngineOptions& options = arguments.engine;
  ModelText model(find_model(options.model, ModelFiles::kTokenizer, HubSettings::from_environment(),
                             options.on_download),
                  options);
  if (arguments.tokenize.chat) {
    constexpr std::string_view kSource = "the conversation";
    text = model.render(parse_ordered_json(decode_text(text, kSource), kSource));
  }
  const std::vector<Token> ids =
      model.tokenizer().encode(text, !arguments.tokenize.chat && !arguments.tokenize.no_special);
  if (arguments.json) {
    print_json({{"ids", ids}, {"text", text}}, console);
  } else {
    console.print(fmt::format("{}\n", fmt::join(ids, ",")));
  }
  return 0;
}

int verify_command(const Arguments& arguments, Console& console) {
  const PromptArguments& prompt = arguments.prompt;
  const bool given = prompt.text || prompt.file || !prompt.ids.empty();
  const std::string text = given ? read_prompt(prompt) : "";
  OpenModel open(arguments.engine);
  const int context =
      arguments.engine.context > 0 ? arguments.engine.context : open.config.spec.context;
  const Verdict verdict = verify(
      open, arguments.engine,
      given ? encode_prompt(text, prompt, open.text, console).ids : stock_prompt(open, context));
  if (arguments.json) {
    print_json(verdict_json(verdict), console);
  } else {
    console.print(verdict_table(verdict));
  }
  if (verdict.passed()) return 0;
  fail("{} and {} disagree with reference beyond tolerance; use another device and report this",
       verdict.prefill, verdict.decode);
}

int devices_command(const Arguments& arguments, Console& console) {
  OrderedJson list = OrderedJson::array();
  std::string table;
  for (const DeviceInfo& device : list_devices()) {
    list.push_back(
        {{"name", device.name}, {"available", device.available}, {"detail", device.detail}});
    table += fmt::format("{:10} {:12} {}\n", device.name,
                         device.available ? "available" : "unavailable", device.detail);
  }
  if (arguments.json) {
    print_json({{"devices", list}}, console);
  } else {
    console.print(table);
  }
  return 0;
}

}  // namespace pd::cli
