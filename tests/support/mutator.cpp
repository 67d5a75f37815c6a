#include "support/mutator.h"

#include <gtest/gtest.h>

#include <array>

#include "base/error.h"
#include "base/random.h"

namespace pd::test {
namespace {

// clang-format off
constexpr std::array kNumbers = {
    "0", "1", "2", "3", "7", "-1", "0.5", "1e-300", "1e300", "1048576", "2147483647", "2147483648",
    "4294967297", "9223372036854775808", "18446744073709551615"};
constexpr std::array kOthers = {
    "null", "true", "[]", "{}", "[[]]", R"("")", R"("\\")", R"("a\nb")", R"({"a\nb":{}})"};
// clang-format on

}  // namespace

std::size_t Mutator::below(std::size_t limit) {
  return random_bits(GTEST_FLAG_GET(random_seed), drawn_++) % limit;
}

std::string Mutator::bytes(std::string data) {
  if (data.empty()) return data;
  const std::size_t at = below(data.size());
  data[at] = static_cast<char>(below(2) ? below(256) : data[at] ^ 1 << below(3));
  if (below(10) == 0) data.resize(at);
  return data;
}

std::string Mutator::json(std::string text) {
  constexpr std::string_view kDigits = "0123456789";
  const std::size_t kind = below(4);
  const std::size_t from = below(text.size());
  const std::size_t at = kind == 1 ? text.find_first_of(kDigits, from) : text.find(':', from);
  if (kind == 0 || at == std::string::npos) return bytes(std::move(text));
  const std::string value =
      kind == 3 ? kOthers[below(kOthers.size())] : kNumbers[below(kNumbers.size())];
  if (kind == 1) return text.replace(at, text.find_first_not_of(kDigits, at) - at, value);
  return text.insert(at + 1, value + R"(,"old":)");  // the old value stays, under another key
}

std::string Mutator::splice(std::string text, std::string_view donor) {
  const std::size_t from = below(donor.size());
  const std::string_view piece = donor.substr(from, below(8));
  const std::size_t at = below(text.size() + 1);
  return text.replace(at, below(4), piece);
}

void Mutator::attempt(std::string_view input, const std::function<void()>& read) {
  try {
    read();
    ++accepted_;
  } catch (const Error& error) {
    const std::string_view line = error.what();
    EXPECT_TRUE(!line.empty() && line.find('\n') == line.npos) << line << "\nfrom: " << input;
    ++refused_;
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what() << "\nfrom: " << input;
  }
}

}  // namespace pd::test
