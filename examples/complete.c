/* complete MODEL TEXT: continues the text, for 16 tokens. */

#include <pd/c.h>
#include <stdio.h>

static void print(void* file, const char* piece, size_t length) {
  fwrite(piece, 1, length, file);
  fflush(file);
}

int main(int argc, char** argv) {
  if (argc != 3) {
    fputs("usage: complete MODEL TEXT\n", stderr);
    return 2;
  }
  const float greedy = 0;
  const pd_generate_options options = {.size = sizeof options,
                                       .max_tokens = 16,
                                       .temperature = &greedy,
                                       .on_text = print,
                                       .user = stdout};

  char* error = NULL;
  pd_llm* llm = pd_load(argv[1], NULL, &error);
  pd_reply* reply = llm ? pd_generate(llm, argv[2], &options, &error) : NULL;
  const int failed = !reply;
  if (failed) {
    fprintf(stderr, "error: %s\n", error);
  } else {
    printf("\n%.1f tokens a second\n", pd_reply_decode_tok_s(reply));
  }
  pd_free(error);
  pd_reply_free(reply);
  pd_unload(llm);
  return failed;
}
