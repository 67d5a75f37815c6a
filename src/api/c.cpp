#include "pd/c.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <nlohmann/json.hpp>
#include <span>

#include "base/error.h"
#include "engine/reply_json.h"
#include "pd/llm.h"

// NOLINTBEGIN(readability-identifier-naming): these are C's names
struct pd_llm {
  pd::Llm llm;
};

struct pd_reply {
  pd::Reply reply;
  std::string json;
};
// NOLINTEND(readability-identifier-naming)

namespace pd {
namespace {

// The caller's struct may be an older, shorter one, or a newer one.
template <class Options>
Options complete(const Options* given) {
  constexpr std::size_t kLargest = 4096;
  Options all = {};
  if (!given) return all;
  if (given->size < sizeof given->size || given->size > kLargest) {
    fail<UsageError>("the options' size is {}; set it to the struct's sizeof", given->size);
  }
  const std::span bytes(reinterpret_cast<const char*>(given), given->size);
  const std::size_t known = std::min(bytes.size(), sizeof all);
  if (std::ranges::any_of(bytes.subspan(known), [](char byte) { return byte != 0; })) {
    fail<UsageError>("an option is set that version {} does not know; upgrade libpd", version());
  }
  std::memcpy(&all, given, known);
  return all;
}

template <class T>
T& required(T* pointer, const char* name) {
  if (!pointer) fail<UsageError>("{} is NULL", name);
  return *pointer;
}

std::string text_or(const char* text, const char* otherwise) { return text ? text : otherwise; }

std::vector<std::string> strings(const char* const* list) {
  std::vector<std::string> all;
  for (; list && *list; ++list) all.emplace_back(*list);
  return all;
}

template <class T>
std::optional<T> if_given(const T* value) {
  return value ? std::optional(*value) : std::nullopt;
}

LoadOptions to_cpp(const pd_load_options& c) {
  LoadOptions options = {.prefill = text_or(c.prefill, "auto"),
                         .decode = text_or(c.decode, "auto"),
                         .weights = text_or(c.weights, "auto"),
                         .context = c.context,
                         .threads = c.threads,
                         .peers = strings(c.peers),
                         .peer_key = text_or(c.peer_key, ""),
                         .chat_template = text_or(c.chat_template, ""),
                         .random_weights = c.random_weights != 0,
                         .allow_coarser_peer = c.allow_coarser_peer != 0};
  if (c.on_warning) {
    options.on_warning = [c](std::string_view line) {
      c.on_warning(c.user, std::string(line).c_str());
    };
  }
  return options;
}

GenerateOptions to_cpp(const pd_generate_options& c) {
  GenerateOptions options = {.max_tokens = if_given(c.max_tokens != 0 ? &c.max_tokens : nullptr),
                             .temperature = if_given(c.temperature),
                             .top_k = if_given(c.top_k),
                             .top_p = if_given(c.top_p),
                             .min_p = if_given(c.min_p),
                             .repeat_penalty = if_given(c.repeat_penalty),
                             .seed = if_given(c.seed),
                             .stop = strings(c.stop),
                             .ignore_eos = c.ignore_eos != 0};
  if (c.on_text) {
    options.on_text = [c](std::string_view piece) {
      c.on_text(c.user, std::string(piece).c_str(), piece.size());
    };
  }
  if (c.cancelled) options.cancelled = [c] { return c.cancelled(c.user) != 0; };
  return options;
}

// No exception may reach C.
template <class Make>
auto guarded(char** error, const Make& make) noexcept -> decltype(make()) {
  if (error) *error = nullptr;
  try {
    return make();
  } catch (const std::exception& failure) {
    if (error) *error = ::strdup(failure.what());
  } catch (...) {
    if (error) *error = ::strdup("a callback threw something that is not a std::exception");
  }
  return nullptr;
}

pd_reply* wrap(Reply reply) {
  std::string json = reply_json(reply).dump(-1, ' ', false, OrderedJson::error_handler_t::replace);
  return new pd_reply{std::move(reply), std::move(json)};
}

}  // namespace
}  // namespace pd

const char* pd_version(void) { return pd::version(); }

pd_llm* pd_load(const char* model, const pd_load_options* options, char** error) {
  return pd::guarded(error, [&] {
    return new pd_llm{pd::Llm(&pd::required(model, "model"), pd::to_cpp(pd::complete(options)))};
  });
}

void pd_unload(pd_llm* llm) { delete llm; }

pd_reply* pd_chat(pd_llm* llm, const pd_message* messages, size_t count,
                  const pd_generate_options* options, char** error) {
  return pd::guarded(error, [&] {
    std::vector<pd::Message> all;
    for (const auto [role, content] : std::span(&pd::required(messages, "messages"), count)) {
      all.push_back({&pd::required(role, "a role"), &pd::required(content, "a content")});
    }
    return pd::wrap(pd::required(llm, "llm").llm.chat(all, pd::to_cpp(pd::complete(options))));
  });
}

pd_reply* pd_generate(pd_llm* llm, const char* prompt, const pd_generate_options* options,
                      char** error) {
  return pd::guarded(error, [&] {
    return pd::wrap(
        pd::required(llm, "llm")
            .llm.generate(&pd::required(prompt, "prompt"), pd::to_cpp(pd::complete(options))));
  });
}

const char* pd_reply_text(const pd_reply* reply, size_t* length) {
  if (length) *length = reply->reply.text.size();
  return reply->reply.text.c_str();
}

const char* pd_reply_finish_reason(const pd_reply* reply) { return pd::name_of(reply->reply.end); }
double pd_reply_ttft_ms(const pd_reply* reply) { return reply->reply.timings.ttft_ms; }
double pd_reply_decode_tok_s(const pd_reply* reply) { return reply->reply.timings.decode_tok_s; }
const char* pd_reply_json(const pd_reply* reply) { return reply->json.c_str(); }

void pd_reply_free(pd_reply* reply) { delete reply; }
void pd_free(char* error) { std::free(error); }
