#pragma once

#include <functional>

#include "text/chat/jinja/value.h"

namespace pd::jinja {

// The progress of a for loop, and its `loop` variable. As in Jinja, the loop's condition is put to
// an item as late as possible, so it sees what earlier rounds stored in a namespace.
class Loop : public Object {
 public:
  Loop(Values candidates, std::function<bool(const Value&)> condition, Budget& budget)
      : candidates_(std::move(candidates)), condition_(std::move(condition)), budget_(budget) {}

  // Starts the next round and returns its item, unless the loop is over.
  std::optional<Value> advance();

  Value attribute(std::string_view name) override;
  Value call_method(std::string_view name, const Arguments& arguments) override;

 private:
  // Whether the loop has `count` items or more.
  bool reaches(std::size_t count);

  Values candidates_;
  std::function<bool(const Value&)> condition_;
  Budget& budget_;
  std::size_t examined_ = 0;
  Values accepted_;
  std::size_t round_ = 0;  // from 1
  Value last_seen_;        // by loop.changed
};

}  // namespace pd::jinja
