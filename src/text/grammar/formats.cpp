// Each format's usual spellings, which every validator accepts.

#include <fmt/format.h>

#include <map>
#include <mutex>
#include <string>

#include "text/grammar/regex.h"

namespace pd::grammar {
namespace {

std::map<std::string_view, std::string> format_patterns() {
  // RFC 3339 without the year 0 and leap seconds, which Python refuses.
  const std::string date =
      R"((([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-)"
      R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|)"
      R"((\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)-02-29))";
  const std::string time =
      R"(([01]\d|2[0-3])(:[0-5]\d){2}(\.\d{1,9})?(Z|[-+]([01]\d|2[0-3]):[0-5]\d))";
  const std::string span = R"(T(\d{1,6}H(\d{1,6}M(\d{1,6}S)?)?|\d{1,6}M(\d{1,6}S)?|\d{1,6}S))";
  const std::string days = R"((\d{1,4}Y(\d{1,4}M(\d{1,6}D)?)?|\d{1,4}M(\d{1,6}D)?|\d{1,6}D))";

  const std::string byte = R"((([1-9]?|1\d|2[0-4])\d|25[0-5]))";
  const std::string ipv4 = fmt::format(R"({0}(\.{0}){{3}})", byte);
  const std::string group = "[0-9a-fA-F]{1,4}";
  std::string ipv6 = fmt::format("{0}(:{0}){{7}}", group);
  const auto up_to = [&](int count) {
    return count == 0 ? "" : fmt::format("({0}(:{0}){{0,{1}}})?", group, count - 1);
  };
  for (int before = 0; before <= 7; ++before)
    ipv6 += fmt::format("|{}::{}", up_to(before), up_to(7 - before));

  const std::string label = "[a-zA-Z0-9](-?[a-zA-Z0-9]){0,30}";
  const std::string host = fmt::format(R"(({}\.){{0,3}}[a-zA-Z](-?[a-zA-Z0-9]){{0,30}})", label);
  const std::string word = R"([\w+'=-]+)";
  const std::string letter = R"(([\w.~!$&'()*+,;=@-]|%[0-9a-fA-F]{2}))";
  const std::string tail =
      fmt::format(R"((/({0}|[:/])*)?(\?({0}|[:/?])*)?(#({0}|[:/?])*)?)", letter);
  const std::string uri = fmt::format(
      R"((?:[a-z][a-z0-9+]{{1,15}}://(([a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*\.)*[a-zA-Z](-*[a-zA-Z0-9])*|{0})(:[1-5]?\d{{1,4}})?|file:///|(mailto|urn|tel|data):({1}|:)+){2})",
      ipv4, letter, tail);
  const std::string reference =
      fmt::format(R"({0}|{1}*(/{1}+)*/?(\?({1}|[:/?])*)?(#({1}|[:/?])*)?)", uri, letter);
  return {{"date", date},
          {"time", time},
          {"date-time", date + "T" + time},
          {"duration", fmt::format(R"(P({0}({1})?|{1}|\d{{1,4}}W))", days, span)},
          {"uuid", "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"},
          {"uuid4", "[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}"},
          {"ipv4", ipv4},
          {"ipv6", ipv6},
          {"hostname", host},
          {"email",
           fmt::format(R"({0}(\.{0})*@([a-zA-Z0-9]+(-[a-zA-Z0-9]+)*\.)+[a-zA-Z]{{2,}})", word)},
          {"uri", uri},
          {"uri-reference", reference},
          {"json-pointer", "(/([^~]|~[01])*)?"}};
}

}  // namespace

const Language* find_format(std::string_view name) {
  static const std::map<std::string_view, std::string> patterns = format_patterns();
  constexpr std::pair<std::string_view, std::string_view> kAliases[] = {
      {"url", "uri"},
      {"iri", "uri"},
      {"iri-reference", "uri-reference"},
      {"idn-email", "email"},
      {"idn-hostname", "hostname"}};
  for (const auto& [alias, usual] : kAliases) {
    if (name == alias) name = usual;
  }
  const auto found = patterns.find(name);
  if (found == patterns.end()) return nullptr;

  static std::mutex mutex;
  static std::map<std::string_view, Language> made;
  const std::lock_guard lock(mutex);
  if (!made.contains(found->first))
    made.emplace(found->first, matching("^(" + found->second + ")$"));
  return &made.at(found->first);
}

}  // namespace pd::grammar
