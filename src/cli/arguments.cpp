#include "cli/arguments.h"

#include <CLI/CLI.hpp>

#include "base/error.h"
#include "base/files.h"
#include "cli/commands.h"
#include "cli/suggest.h"
#include "conversation/responder.h"
#include "engine/version.h"
#include "text/tokenizer/stop_filter.h"

namespace pd::cli {
namespace {

constexpr int kMaxTokens = 1 << 30;

CLI::Validator between(int low, int high) { return CLI::Range(low, high).description(""); }

void add_seconds(CLI::App& command, const std::string& name, std::chrono::milliseconds& out,
                 const std::string& about) {
  const auto set = [&out](double seconds) {
    out = std::chrono::milliseconds(std::llround(1e3 * seconds));
  };
  command.add_option_function<double>(name, set, about)
      ->check(CLI::Range(0.01, 86400.0).description(""))
      ->type_name("SECONDS");
}

CLI::Option* add_size(CLI::App& command, const std::string& name, std::optional<std::size_t>& out,
                      const std::string& about) {
  return command.add_option(name, out, about)
      ->transform(CLI::AsSizeValue(false).description(""))
      ->type_name("SIZE");
}

// Flags that are resolved once all are known.
struct Pending {
  std::optional<std::string> device, prefill, decode, draft;
  std::string weights = "auto";
  std::string kv = "f16";
  std::string package_weights = "f16";
  std::string attention = "grouped";
  std::string wire = "auto";
  std::string role = "both";
  SchedulerLimits server_limits = {.parallel = 32, .waiting = 256};
};

constexpr const char* kAboutModel =
    "A hub id, as owner/name[:Q4_K_M]; a downloaded model's short name; a folder; or a .gguf file";

// `prefix` tells two of the flags from those of the same name for the other devices.
void add_packages(CLI::App& command, ExportOptions& out, Pending& pending,
                  const std::string& prefix) {
  CLI::App& group = *command.add_option_group("Core ML packages");
  group.add_option(prefix + "context", out.context, "Positions they cover (16384, or the model's)")
      ->check(between(1, kMaxTokens));
  group.add_option(prefix + "weights", pending.package_weights, "Their type (f16)")
      ->check(CLI::IsMember(std::vector<std::string>(ExportOptions::kWeightNames.begin(),
                                                     ExportOptions::kWeightNames.end())));
  group.add_option("--macos", out.macos, "The earliest that must run them (15, or this Mac's)")
      ->check(CLI::IsMember({14, 15}));
  group.add_option("--chunk", out.chunk, "Tokens in one call (128)")->check(between(1, kMaxTokens));
  group.add_option("--layers-per-package", out.layers_per_package, "By default, by a layer's size")
      ->check(between(1, kMaxTokens));
  group.add_option("--attention", pending.attention, "By KV group, or head by head (grouped)")
      ->check(CLI::IsMember({"grouped", "head"}));
}

void add_peers(CLI::App& command, EngineOptions& engine, Pending& pending) {
  CLI::App& group = *command.add_option_group("Other machines");
  group.add_option("--peer", engine.peers, "A prefill worker that may be used; repeatable")
      ->allow_extra_args(false)
      ->type_name("URL");
  group.add_option("--peer-key", engine.remote.key, "Their API key")->envname("PD_PEER_KEY");
  group.add_flag("--allow-coarser-peer", engine.remote.allow_coarser,
                 "Use one with coarser weights or KV than ours, which changes answers");
  add_seconds(group, "--peer-timeout", engine.remote.timeout,
              "Silence after which one is given up (10)");
  group.add_option("--kv-wire", pending.wire, "q8 halves the KV that they send (auto)")
      ->check(CLI::IsMember({"auto", "q8"}));
}

void add_devices(CLI::App& command, EngineOptions& engine, Pending& pending) {
  CLI::App& group = *command.add_option_group("Model and devices");
  group
      .add_option("--prefill", pending.prefill,
                  "Device that reads the prompt (auto); also ane, ane-sim, http://HOST:PORT, "
                  "or A+B for two at once")
      ->type_name("DEV");
  group.add_option("--decode", pending.decode, "Device that writes the answer (auto)")
      ->type_name("DEV");
  group
      .add_option("--device", pending.device,
                  "Both: auto, cpu, cpu:N, cuda, cuda:N, mlx or reference; or A,B to spread the "
                  "model over several")
      ->type_name("DEV");
  group.add_option("--weights", pending.weights, "auto (as stored), f32, f16, bf16, q8 or q4");
  add_size(group, "--gpu-memory", engine.gpu_memory,
           "The most to take on each NVIDIA GPU, as 8GiB (what is free)");
  group.add_option("--kv", pending.kv, "f16, or q8 to nearly halve the KV cache (f16)");
  group.add_option("-c,--context", engine.context, "Tokens for one sequence (the model's own)")
      ->check(between(1, kMaxTokens));
  group.add_option("--threads", engine.threads, "Threads in all (the usable cores)")
      ->check(between(1, 1024));
  group.add_option("--chat-template", engine.chat_template, "Replaces the model's Jinja template")
      ->type_name("FILE");
  add_peers(command, engine, pending);
  add_packages(command, engine.core_ml.shape, pending, "--ane-");
}

void add_drafts(CLI::App& command, EngineOptions& engine, Pending& pending) {
  CLI::App& group =
      *command.add_option_group("Drafts, which change the speed and never the answer");
  group
      .add_option("--draft", pending.draft,
                  "auto, off, lookup, mtp or a smaller model (auto; for bench, off)")
      ->type_name("D");
  group
      .add_option("--draft-device", engine.draft_device,
                  "Where that model runs (beside the decoder)")
      ->type_name("DEV");
}

void add_saved_prompts(CLI::App& command, EngineOptions& engine) {
  CLI::App& group = *command.add_option_group("Prompts that outlast the process");
  CLI::Option* folder =
      group.add_option("--cache-dir", engine.cache_dir, "Keep what was read of them there (off)")
          ->type_name("DIR");
  add_size(group, "--cache-dir-size", engine.cache_dir_bytes, "The most that it holds (10GiB)")
      ->needs(folder);
}

CLI::Option* add_text(CLI::App& command, PromptArguments& out, const std::string& name) {
  return command.add_option(name, out.text, "Put -- before one that starts with a dash");
}

CLI::Option* add_one_file(CLI::App& command, PromptArguments& out) {
  const auto set = [&out](const std::string& file) { out.files = {file}; };
  return command.add_option_function<std::string>("--file", set, "The text; - is standard input")
      ->type_name("FILE");
}

CLI::Option* add_system(CLI::App& command, PromptArguments& out) {
  return command.add_option("--system", out.system, "The system message");
}

void add_prompt(CLI::App& command, PromptArguments& out) {
  add_text(command, out, "prompt");
  command.add_option("--file", out.files, "Text to put before it; - is standard input; repeatable")
      ->allow_extra_args(false)
      ->type_name("FILE");
  CLI::Option* system = add_system(command, out);
  command.add_flag("--raw", out.raw, "Continue the text, without the chat template")
      ->excludes(system);
  command.add_option("--ids", out.ids, "A prompt of token ids, such as 1,2,3")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->excludes("prompt", "--file", "--system");
}

void add_sampling(CLI::App& command, GenerateOptions& out) {
  CLI::App& group = *command.add_option_group("Sampling");
  group.add_option("--temperature,--temp", out.temperature, "0 is greedy");
  group.add_option("--top-k", out.top_k, "Keep the K likeliest tokens; 0 keeps all");
  group.add_option("--top-p", out.top_p, "Keep the likeliest tokens that add up to this");
  group.add_option("--min-p", out.min_p, "Drop tokens below this share of the likeliest");
  group.add_option("--repeat-penalty", out.repeat_penalty, "Above 1 discourages repeats");
  group.add_option("--seed", out.seed, "Makes the draws repeatable (random)");
}

void add_answer(CLI::App& command, GenerateOptions& out) {
  command
      .add_option("-n,--max-tokens", out.max_tokens, "Longest answer (until EOS or the context)")
      ->check(between(1, kMaxTokens));
  command.add_option("--stop", out.stop, "End the answer before this text; repeatable")
      ->allow_extra_args(false);
  command.add_flag("--ignore-eos", out.ignore_eos, "Go on past the model's end tokens");
  command
      .add_option("--logprobs", out.logprobs, "With --json, the K likeliest tokens at each step")
      ->check(between(0, kMaxTokens));
}

void add_bench(CLI::App& command, BenchArguments& out) {
  command.add_option("-p,--prompt-tokens", out.prompt_lengths, "Prompt lengths (128,512)")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(between(1, kMaxTokens));
  command.add_option("-n,--max-tokens", out.output_tokens, "Tokens out (128)")
      ->check(between(1, kMaxTokens));
  command.add_option("--batch", out.batch, "Sequences at once (1)")->check(between(1, 128));
  command.add_option("--repeat", out.repeat, "Timed runs after the warm-up (3)")
      ->check(between(1, 10000));
  command.add_option("--cached", out.cached, "How much of each prompt is already held (0)")
      ->check(between(0, kMaxTokens));
}

void add_plan(CLI::App& command, PlanArguments& out) {
  command.add_option("-p,--prompt-tokens", out.prompt_tokens, "The prompt's length (512)")
      ->check(between(1, kMaxTokens / 2));
  command.add_option("-n,--max-tokens", out.output_tokens, "Tokens out (128)")
      ->check(between(1, kMaxTokens / 2));
  command.add_option("--cached", out.cached, "How much of the prompt the decoder holds (0)")
      ->check(between(0, kMaxTokens));
  command.add_flag("--remeasure", out.remeasure, "Forget the devices' earlier measurements");
}

void add_server(CLI::App& command, Arguments& arguments, Pending& pending) {
  server::ServerOptions& out = arguments.server;
  SchedulerLimits& limits = pending.server_limits;
  const auto not_empty = [](const std::string& text) { return text.empty() ? "it is empty" : ""; };
  command.add_option("--host", out.host, "Address to listen on (127.0.0.1)")->check(not_empty);
  command.add_option("--port", out.port, "0 is any free one (8080)")->check(between(0, 65535));
  command
      .add_option("--api-key", out.api_key, "Needed for everything but /health and the chat page")
      ->envname("PD_API_KEY")
      ->check(not_empty);
  command
      .add_option("--allow-origin", out.allowed_origins,
                  "Lets that origin's pages in; repeatable, or *")
      ->allow_extra_args(false);
  command.add_option("--parallel", limits.parallel, "Answers under way at once (32)")
      ->check(between(1, 128));
  command.add_option("--queue", limits.waiting, "Answers that may wait beyond those (256)")
      ->check(between(0, 10000));
  add_size(command, "--memory", arguments.memory,
           "What the models may take on each device, as 16GiB (90% of what is free)");
  add_size(command, "--cache", limits.cache_bytes,
           "KV and checkpoints for later prompts, as 2GiB (half of KV memory)");
  command.add_option("--role", pending.role, "Its part in a pair or a fleet (both)")
      ->check(CLI::IsMember({"both", "prefill", "decode"}));
  add_size(command, "--hold-bytes", out.hold.bytes,
           "KV waiting for other machines (a quarter of free memory)");
  add_seconds(command, "--hold-time", out.hold.time, "How long it waits to be pulled (60)");
}

void refuse_flags_for_one_model(const Pending& pending, const EngineOptions& engine) {
  for (const auto& [is_given, flag] : {std::pair(pending.role == "prefill", "--role prefill"),
                                       {!engine.chat_template.empty(), "--chat-template"},
                                       {!engine.trace.empty(), "--trace"},
                                       {engine.has_draft_model(), "a draft model"}}) {
    if (is_given) fail<UsageError>("{} needs a server of one model; name just one", flag);
  }
}

// Finds what is wrong before a model is downloaded or loaded.
void resolve(const Pending& pending, Arguments& out) {
  out.engine.prefill = pending.prefill.value_or(pending.device.value_or("auto"));
  out.engine.decode = pending.decode.value_or(pending.device.value_or("auto"));
  // A benchmark's random text would make lucky drafts pass for speed.
  const bool answers =
      out.command == run_command || out.command == chat_command || out.command == serve_command;
  out.engine.draft = pending.draft.value_or(answers ? "auto" : "off");
  choose_weights(pending.weights, out.engine.weights);
  out.engine.kv = kv_type_named(pending.kv);
  ExportOptions& shape = out.engine.core_ml.shape;
  const auto& types = ExportOptions::kWeightNames;
  shape.weights = static_cast<ExportOptions::Weights>(
      std::ranges::find(types, pending.package_weights) - types.begin());
  if (pending.attention == "head") shape.attention = ExportOptions::Attention::kHeadByHead;
  out.engine.remote.q8 = pending.wire == "q8";
  if (out.command == serve_command) {
    out.engine.limits = pending.server_limits;
    out.engine.remote.may_be_away = true;
    out.server.prefills_for_others = pending.role != "decode";
    if (pending.role == "prefill" && !out.engine.peers.empty()) {
      fail<UsageError>("a server with --role prefill has no use for --peer; leave one of them out");
    }
    if (out.models.size() != 1) refuse_flags_for_one_model(pending, out.engine);
  }
  if (out.memory && (out.engine.has_draft_model() || out.engine.draft_device != "auto"))
    fail<UsageError>("--memory cannot count a draft model or --draft-device; leave one out");
  check_sampling(sampling_of(out.generate, {}));
  const StopFilter checked(out.generate.stop);
  if (out.prompt.system) out.prompt.system = decode_text(*out.prompt.system, "--system");
}

void add_flags_of(const CLI::App& command, std::vector<std::string>& flags) {
  for (const CLI::Option* option : command.get_options()) {
    for (const std::string& name : option->get_lnames()) flags.push_back("--" + name);
  }
  for (const CLI::App* group : command.get_subcommands({})) add_flags_of(*group, flags);
}

// What was wrong with the words, and what may have been meant.
std::string explain(const CLI::App& app, const CLI::ParseError& error) {
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  const std::vector<std::string> unread = app.remaining(true);
  const std::string help = fmt::format("see `pd-engine {}--help`",
                                       chosen.empty() ? "" : chosen.front()->get_name() + " ");
  if (unread.empty()) return fmt::format("{}; {}", error.what(), help);
  std::vector<std::string> known;
  if (chosen.empty()) {
    for (const CLI::App* command : app.get_subcommands({})) known.push_back(command->get_name());
    return fmt::format("{:?} is not a command; {}", unread.front(),
                       did_you_mean(unread.front(), known).value_or(help));
  }
  for (const std::string& word : unread) {
    if (!word.starts_with('-') || word == "--") continue;
    const std::string flag = word.substr(0, word.find('='));
    add_flags_of(*chosen.front(), known);
    return fmt::format("{} has no flag {}; {}", chosen.front()->get_name(), flag,
                       did_you_mean(flag, known).value_or(help));
  }
  return fmt::format("{}; put a text of several words in quotes, or {}", error.what(), help);
}

}  // namespace

std::optional<Arguments> parse_arguments(int argc, char** argv) {
  Arguments out;
  Pending pending;
  CLI::App app("Runs a language model with prefill on one device and decode on another.",
               "pd-engine");
  app.set_version_flag("--version", fmt::format("pd-engine {} (commit {})\nback ends: {}",
                                                version(), commit(), built_backends()));
  app.footer("Example: pd-engine chat HuggingFaceTB/SmolLM2-135M-Instruct");
  app.require_subcommand(0, 1);
  const auto add_command = [&](const std::string& name, const std::string& about,
                               const std::string& example,
                               decltype(out.command) function) -> CLI::App& {
    CLI::App& command = *app.add_subcommand(name, about);
    command.footer(fmt::format("Example: pd-engine {} {}", name, example));
    command.callback([&out, function] { out.command = function; });
    command.add_flag("--json", out.json, "Print one JSON document");
    if (function == devices_command || function == list_command) return command;
    if (function == pull_command || function == rm_command) {
      command.add_option("model", out.models, "Its hub id, as owner/name[:Q4_K_M]")->required();
      return command;
    }
    if (function == serve_command) {
      command.add_option("model", out.models,
                         kAboutModel + std::string(" (all that are downloaded)"));
    } else {
      command.add_option("model", out.engine.model, kAboutModel)
          ->required(function != doctor_command);
    }
    command.add_flag("--random-weights", out.engine.weights.random,
                     "Seeded weights and a byte tokenizer; needs only config.json");
    if (function != export_command) add_devices(command, out.engine, pending);
    if (name == "run" || name == "chat" || name == "serve" || name == "bench") {
      command.add_option("--trace", out.engine.trace, "Write what each device did, for Perfetto")
          ->type_name("FILE");
      add_drafts(command, out.engine, pending);
      if (name != "bench") add_saved_prompts(command, out.engine);
    }
    return command;
  };

  CLI::App& run =
      add_command("run", "Answer a prompt", "MODEL \"Why is the sky blue?\"", run_command);
  add_prompt(run, out.prompt);
  add_answer(run, out.generate);
  add_sampling(run, out.generate);

  CLI::App& chat =
      add_command("chat", "Hold a conversation", "MODEL --system \"Be brief.\"", chat_command);
  add_system(chat, out.prompt);
  add_answer(chat, out.generate);
  add_sampling(chat, out.generate);

  add_server(add_command("serve", "Serve OpenAI's and Anthropic's APIs, and a chat page",
                         "MODEL --port 8080", serve_command),
             out, pending);

  add_command("pull", "Download a model", "HuggingFaceTB/SmolLM2-135M-Instruct", pull_command);
  add_command("list", "Show the downloaded models", "--json", list_command).alias("ls");
  add_command("rm", "Delete a downloaded model", "SmolLM2-135M-Instruct", rm_command)
      .add_flag("-y,--yes", out.yes, "Do not ask first");

  CLI::App& tokenize =
      add_command("tokenize", "Print a text's token ids", "MODEL \"Hello\"", tokenize_command);
  CLI::Option* text = add_text(tokenize, out.prompt, "text");
  add_one_file(tokenize, out.prompt)->excludes(text);
  tokenize.add_flag("--no-special", out.tokenize.no_special, "Add no BOS or EOS");
  tokenize.add_flag("--chat", out.tokenize.chat, "The text is a conversation in JSON");

  CLI::App& bench =
      add_command("bench", "Measure prefill and decode", "MODEL -p 128,512 -n 128", bench_command);
  add_bench(bench, out.bench);
  add_sampling(bench, out.generate);

  add_plan(add_command("plan", "Predict each way to read a prompt", "MODEL -p 2048 -n 128",
                       plan_command),
           out.plan);

  add_prompt(add_command("verify", "Compare devices with the fp32 reference", "MODEL --device cpu",
                         verify_command),
             out.prompt);

  add_one_file(add_command("perplexity", "Score a text, in windows of --context tokens (512)",
                           "MODEL --file book.txt", perplexity_command),
               out.prompt)
      ->required();

  CLI::App& write = add_command("export", "Write the Core ML packages for prefill",
                                "MODEL --out packages", export_command);
  write.add_option("--out", out.export_folder, "Where to; missing, empty or an earlier export")
      ->type_name("DIR")
      ->required();
  add_packages(write, out.engine.core_ml.shape, pending, "--");

  add_command("doctor", "Check and time every pair of devices, for a bug report", "MODEL",
              doctor_command);
  add_command("devices", "List the devices", "--json", devices_command);

  // CLI11 takes the words from the back.
  std::vector<std::string> words(argv + std::min(argc, 1), argv + argc);
  if (!words.empty() && words.front() == "help") {
    words.erase(words.begin());
    words.emplace_back("--help");
  }
  std::ranges::reverse(words);
  try {
    app.parse(words);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw UsageError(explain(app, error));
  }
  if (!out.command) fail<UsageError>("name a command, such as run or chat; see `pd-engine --help`");
  resolve(pending, out);
  return out;
}

}  // namespace pd::cli
