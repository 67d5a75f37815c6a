#include "server/refused_fields.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "server/fleet.h"

namespace pd::server {
namespace {

struct Unsupported {
  std::string_view name;
  std::string_view harmless = "[]";
};

constexpr Unsupported kUnsupported[] = {
    // OpenAI's
    {"audio"},
    {"function_call", R"(["none"])"},
    {"functions", "[[]]"},
    {"max_output_tokens"},
    {"modalities", R"([["text"]])"},
    {"prediction"},
    {"suffix", R"([""])"},
    {"verbosity", R"(["medium"])"},
    {"web_search_options"},

    // vLLM's, and its router's
    {"allowed_token_ids"},
    {"bad_words", "[[]]"},
    {"chat_template"},
    {"documents", "[[]]"},
    {"ebnf"},
    {"guided_grammar"},
    {"guided_regex"},
    {"guided_whitespace_pattern"},
    {"include_reasoning", "[true]"},
    {"include_stop_str_in_output", "[false]"},
    {"logits_processors", "[[]]"},
    {"logprob_token_ids"},
    {"lora_path"},
    {"no_stop_trim", "[false]"},
    {"prompt_embeds"},
    {"prompt_logprobs"},
    {"regex"},
    {"repetition_detection"},
    {"return_prompt_text", "[false]"},
    {"return_token_ids", "[false]"},
    {"return_tokens_as_token_ids", "[false]"},
    {"separate_reasoning", "[true]"},
    {"skip_special_tokens", "[true]"},
    {"structural_tag"},
    {"thinking_token_budget", "[-1]"},
    {"truncate_prompt_tokens"},
    {"use_beam_search", "[false]"},
    {"vllm_xargs", "[{}]"},
    {"watermarking", "[false]"},

    // llama.cpp's. A sampler's other fields do nothing while the one here turns it off.
    {"adaptive_target", "[-1]"},
    {"dry_multiplier", "[0]"},
    {"dynatemp_range", "[0]"},
    {"grammar", R"([""])"},
    {"grammar_lazy", "[false]"},
    {"image_data", "[[]]"},
    {"input_extra", "[[]]"},
    {"input_prefix", R"([""])"},
    {"input_suffix", R"([""])"},
    {"lora", "[[]]"},
    {"min_keep", "[0, 1]"},
    {"mirostat", "[0]"},
    {"n_indent", "[0]"},
    {"n_probs", "[0]"},
    {"post_sampling_probs", "[false]"},
    {"preserved_tokens", "[[]]"},
    {"reasoning_budget_tokens", "[-1]"},
    {"reasoning_format", R"(["auto", "deepseek"])"},
    {"response_fields", "[[]]"},
    {"return_tokens", "[false]"},
    {"samplers"},
    {"stop_sequences", "[[]]"},
    {"system", R"([""])"},
    {"t_max_predict_ms", "[-1, 0]"},
    {"tfs_z", "[1]"},
    {"thinking_budget_tokens", "[-1]"},
    {"top_n_sigma", "[-1, 0]"},
    {"typical_p", "[1]"},
    {"xtc_probability", "[0]"},
};

}  // namespace

void refuse_unless(const Field& field, std::string_view harmless) {
  if (!field) return;
  const OrderedJson values = OrderedJson::parse(harmless);
  if (std::ranges::find(values, field.json()) == values.end()) {
    field.refuse("is not supported by this server; leave it out");
  }
}

void refuse_unsupported_fields(const Field& body) {
  for (const auto& [name, harmless] : kUnsupported) refuse_unless(body[name], harmless);
  // The router sets it for the prefill worker, which writes no answer.
  if (!asks_for_prefill_only(body)) refuse_unless(body["min_tokens"], "[0]");
}

}  // namespace pd::server
