#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace pd::test {

// Seeded damage for fuzz tests, the same on every platform, and a count of how it was taken.
// --gtest_random_seed=N gives other damage.
class Mutator {
 public:
  std::size_t below(std::size_t limit);

  // One byte changed, or now and then the end cut off.
  std::string bytes(std::string data);
  // Mostly still JSON, with an awkward value in one place.
  std::string json(std::string text);
  // A few characters replaced by a few of the donor's.
  std::string splice(std::string text, std::string_view donor);

  // Fails the test, showing `input`, unless `read` returns or throws a pd::Error of one line.
  void attempt(std::string_view input, const std::function<void()>& read);
  int accepted() const { return accepted_; }
  int refused() const { return refused_; }

 private:
  std::uint64_t drawn_ = 0;
  int accepted_ = 0;
  int refused_ = 0;
};

}  // namespace pd::test
