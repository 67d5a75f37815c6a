#include "text/grammar/constant.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

namespace pd::grammar {
namespace {

// A double counts as its shortest decimal, which is what its author wrote.
Fixed double_to_fixed(double value, bool up) {
  if (value < 0) return -double_to_fixed(-value, !up);
  if (value >= 1e20) return kLargest + 1;
  if (value >= kExactDoubles) return static_cast<Fixed>(value) * kOne;
  const std::string text = fmt::format("{}", std::abs(value));
  const std::size_t end = std::min(text.find('e'), text.size());
  int shift = 18 + (end < text.size() ? std::stoi(text.substr(end + 1)) : 0);
  Fixed result = 0;
  for (std::size_t at = 0; at < end; ++at) {
    if (text[at] != '.') result = result * 10 + (text[at] - '0');
    shift -= at > text.find('.');
  }
  for (; shift > 0; --shift) result *= 10;
  for (; shift < 0; ++shift) result = (result + (up ? 9 : 0)) / 10;
  return result;
}

}  // namespace

Fixed to_fixed(const OrderedJson& number, bool up) {
  if (number.is_number_float()) return double_to_fixed(number.get<double>(), up);
  return number.is_number_unsigned() ? number.get<std::uint64_t>() * kOne
                                     : number.get<std::int64_t>() * kOne;
}

bool is_whole(const OrderedJson& json) {
  return json.is_number() && std::floor(json.get<double>()) == json.get<double>();
}

std::string spelling(const OrderedJson& json) {
  if (json.is_number_float() && is_whole(json)) {
    return fmt::format("{:.0f}", json.get<double>() + 0.0);
  }
  if (!json.is_structured()) return json.dump();
  std::vector<std::string> items;
  for (const auto& item : json.items()) {
    items.push_back(json_string(item.key()) + spelling(item.value()) + ",");
  }
  std::ranges::sort(items);
  std::string text = json.is_array() ? "[" : "{";
  for (const std::string& item : items) text += item;
  return text + "}";
}

Constant to_constant(const OrderedJson& json) { return {type_of(json), json.dump()}; }

std::string json_string(const std::string& text) { return OrderedJson(text).dump(); }

}  // namespace pd::grammar
