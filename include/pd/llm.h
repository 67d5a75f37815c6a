#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "pd/error.h"

// PD-Engine's C++ API. All text is UTF-8. Later releases may add fields at the end of these
// structs, so name the fields that you set, and recompile. pd/c.h needs no recompiling.
namespace pd {

// Such as "0.1.0". The string is static, and any thread may ask.
const char* version() noexcept;

// Each field means what the command line's flag of that name does.
struct LoadOptions {
  std::string prefill = "auto";
  std::string decode = "auto";
  std::string weights = "auto";
  int context = 0;  // 0 for the model's own, as far as memory allows
  int threads = 0;  // 0 for the cores that this process may use
  std::vector<std::string> peers;
  std::string peer_key;
  std::string chat_template;  // a file's path
  bool random_weights = false;
  // Optional. Gets each warning, one at a time, while the Llm is being made or destroyed; perhaps
  // on another thread. It must not throw.
  std::function<void(std::string_view line)> on_warning;
  bool allow_coarser_peer = false;
  std::string draft = "auto";
  std::string draft_device = "auto";
  std::optional<std::size_t> gpu_memory;  // sizes are in bytes
  std::string kv = "f16";
  std::string cache_dir;
  std::optional<std::size_t> cache_dir_size;
};

struct GenerateOptions {
  std::optional<int> max_tokens;  // by default, until the model stops or the context is full
  // By default these are the model's own, and the seed is random. Temperature 0 is greedy.
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repeat_penalty;
  std::optional<std::uint64_t> seed;
  // Each ends the reply, and is not part of it. They spare a chat's thought, and may hold special
  // tokens. There may be 256, of 4,096 bytes each.
  std::vector<std::string> stop;
  bool ignore_eos = false;
  int logprobs = 0;  // how many of the likeliest tokens to report with each

  // Both are optional, and run on the calling thread. What they throw ends the work and is passed
  // on. Gets each new piece of the reply: whole characters, valid only during the call.
  std::function<void(std::string_view piece)> on_text;
  // Asked at each token, and at least every 50 ms. True cancels. To cancel from another thread,
  // have it read a std::atomic<bool>.
  std::function<bool()> cancelled;
  // Optional, and run as those two are. Called about every 50 ms until the first token, with how
  // many of the prompt's tokens have been read.
  std::function<void(int done, int total)> on_prefill;
};

struct Message {
  std::string role;  // "system", "user" or "assistant"
  std::string content;
};

// A plain value, which the caller owns. Times are in milliseconds from the request's start.
struct Reply {
  enum class End { kStop, kLength, kCancelled };

  // Positions [start, end) of the prompt, and who read them: a device, or "cache".
  struct Part {
    std::string device;
    int start = 0;
    int end = 0;
    double start_ms = 0;
    double end_ms = 0;
  };

  struct Timings {
    double prefill_ms = 0;
    double handoff_ms = 0;         // from then until the last KV had landed
    double transfer_start_ms = 0;  // when KV began to cross, if any did
    double transfer_end_ms = 0;
    std::size_t kv_bytes = 0;  // that crossed between devices
    double ttft_ms = 0;        // until the first token
    double predicted_ms = 0;   // what the planner expected of that; 0 if it had not measured
    double decode_tok_s = 0;   // over the tokens after the first
    int drafted = 0;           // guesses that were checked,
    int accepted = 0;          // and those of them that were kept
  };

  struct Logprob {
    std::int32_t id = 0;
    float logprob = 0;
  };

  std::string text;  // all that the model wrote, with any thought and its <think> markers
  End end = End::kStop;
  std::vector<std::int32_t> prompt_ids;
  std::vector<std::int32_t> output_ids;            // with the end token, if one came
  std::vector<std::vector<Logprob>> top_logprobs;  // for each output token, if asked for
  std::uint64_t seed = 0;
  std::vector<Part> plan;  // what really ran
  std::string decode_device;
  // A line for each device that failed and was worked around, and for any part of the prompt that
  // the model could not be shown.
  std::vector<std::string> notes;
  Timings timings;
  // The text's thought, if it is a chat's and has one, and the rest.
  std::string reasoning;
  std::string content;
  int fallbacks = 0;  // how many of the notes tell of a device
};

class Responder;

// A model loaded on its devices, which owns their threads and memory.
//
// Any number of threads may call it at once, and their requests are batched. It remembers the KV of
// recent requests, so a prompt that starts as an earlier one did is read only from where they
// differ. Its functions throw Error, or std::bad_alloc; it stays usable afterwards.
class Llm {
 public:
  // `model` is a folder, a GGUF file, or a hub id, which is downloaded if need be. If its weights
  // are overwritten while the Llm lives, every later call throws.
  explicit Llm(const std::string& model, const LoadOptions& options = {});
  // No call may be under way when it is destroyed or moved. After a move it can only be destroyed
  // or assigned to.
  ~Llm();
  Llm(Llm&&) noexcept;
  Llm& operator=(Llm&&) noexcept;

  // The most tokens that a prompt and its reply may have together.
  int context() const noexcept;

  // These three block until the reply has ended, and keep none of their arguments. A prompt that is
  // empty or over the context is an error. Cancelling is not: the reply has what came until then.

  // The assistant's next turn, through the model's chat template. A message's text stays text,
  // even if it spells a control token.
  Reply chat(const std::vector<Message>& messages, const GenerateOptions& options = {});
  // Continues a text.
  Reply generate(std::string_view prompt, const GenerateOptions& options = {});
  // Continues token ids. If the model has no tokenizer, the reply has ids and no text.
  Reply generate_from_ids(const std::vector<std::int32_t>& prompt,
                          const GenerateOptions& options = {});

 private:
  std::unique_ptr<Responder> responder_;
};

}  // namespace pd
