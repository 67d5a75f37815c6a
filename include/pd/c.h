#ifndef PD_C_H
#define PD_C_H

/* PD-Engine's C API. A program built against it runs with every later libpd.
 *
 * Text is UTF-8 and ends in NUL. No function keeps a pointer that it was given, but for
 * pd_load_options.user.
 *
 * Errors: a function that fails returns NULL. If `error` is not NULL, it then points `*error` at
 * one line that names the cause, to be freed with pd_free; on success it sets it to NULL.
 *
 * Options: zero the struct, set `size` to its sizeof, then set what you need. Zero always means the
 * default, and a NULL struct means all defaults. An older library refuses only a field that it does
 * not know and that is not zero. pd/llm.h says more of each field.
 */

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct pd_llm pd_llm;     /* any number of threads may use one at once */
typedef struct pd_reply pd_reply; /* never changes, and may outlive its pd_llm */

typedef struct pd_load_options {
  size_t size;
  const char* prefill;
  const char* decode;
  const char* weights;
  const char* const* peers; /* ends in NULL */
  const char* peer_key;
  const char* chat_template;
  int32_t context;
  int32_t threads;
  int64_t random_weights;
  /* Called during pd_load and pd_unload, perhaps on another thread. */
  void (*on_warning)(void* user, const char* line);
  void* user;
  int64_t allow_coarser_peer;
} pd_load_options;

typedef struct pd_generate_options {
  size_t size;
  int32_t max_tokens;
  int32_t ignore_eos;
  /* NULL for the model's own setting, and for a random seed. */
  const float* temperature;
  const int32_t* top_k;
  const float* top_p;
  const float* min_p;
  const float* repeat_penalty;
  const uint64_t* seed;
  const char* const* stop; /* ends in NULL */
  /* Both run on the calling thread. A piece is whole characters, valid only during the call. */
  void (*on_text)(void* user, const char* piece, size_t length);
  int (*cancelled)(void* user); /* asked at each token and every 50 ms; not 0 cancels */
  void* user;
} pd_generate_options;

typedef struct pd_message {
  const char* role;
  const char* content;
} pd_message;

/* A static string. */
const char* pd_version(void);

/* `model` is a folder, a GGUF file or a hub id. The caller owns the result. */
pd_llm* pd_load(const char* model, const pd_load_options* options, char** error);
/* No call on it may be under way. */
void pd_unload(pd_llm* llm);

/* These block until the reply has ended. The caller owns the result; a cancelled reply is no error.
 */
pd_reply* pd_chat(pd_llm* llm, const pd_message* messages, size_t count,
                  const pd_generate_options* options, char** error);
pd_reply* pd_generate(pd_llm* llm, const char* prompt, const pd_generate_options* options,
                      char** error);

/* These cannot fail, and their strings last as long as the reply. `length` may be NULL. */
const char* pd_reply_text(const pd_reply* reply, size_t* length);
const char* pd_reply_finish_reason(const pd_reply* reply); /* "stop", "length" or "cancelled" */
double pd_reply_ttft_ms(const pd_reply* reply);
double pd_reply_decode_tok_s(const pd_reply* reply);
const char* pd_reply_json(const pd_reply* reply); /* all of it, as `pd-engine run --json` prints */

/* These two and pd_unload accept NULL. */
void pd_reply_free(pd_reply* reply);
void pd_free(char* error);

#ifdef __cplusplus
}
#endif

#endif
