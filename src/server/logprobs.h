#pragma once

#include <vector>

#include "base/json.h"
#include "scheduler/request.h"
#include "server/reply_writer.h"
#include "text/tokenizer/tokenizer.h"

namespace pd::server {

// A choice's `logprobs`. As JSON they take a hundred times the memory, so they become that late,
// and a few at a time.
class Logprobs {
 public:
  // `tokenizer` must outlive this. Each token keeps `top` of its likeliest rivals.
  Logprobs(const Tokenizer& tokenizer, bool for_chat, int top)
      : tokenizer_(tokenizer), for_chat_(for_chat), top_(top) {}

  // A prompt's first token follows nothing, so it has no `top` and no log-probability.
  void add(OutputToken token);
  bool empty() const { return entries_.empty(); }

  // Both give those added since the last `take`.
  OrderedJson take();
  void write(const Sink& sink) const;

 private:
  struct Entry {
    OutputToken token;
    bool is_scored = false;
    std::size_t offset = 0;  // in characters
  };

  OrderedJson json_of(std::span<const Entry> entries) const;

  const Tokenizer& tokenizer_;
  bool for_chat_;
  std::size_t top_;
  std::vector<Entry> entries_;
  std::size_t characters_ = 0;
};

}  // namespace pd::server
