#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/utf8.h"
#include "support/mutator.h"
#include "support/support.h"
#include "text/chat/chat_template.h"
#include "text/chat/jinja/interpreter.h"
#include "text/chat/jinja/parser.h"

namespace pd {
namespace {

using test::error_of;
using testing::HasSubstr;

// Made by tests/oracles/make_template_fixtures.py.
OrderedJson read_cases() {
  return parse_ordered_json(read_file(test::fixture("text/chat/data/cases.json")), "cases.json");
}

std::string render_file(const std::string& source, const OrderedJson& conversation) {
  const test::TempDir folder;
  return ChatTemplate::load(folder.path(), folder.write("case.jinja", source))
      ->render(conversation)
      .text();
}

std::string render(const std::string& source) {
  return jinja::render(jinja::parse(source), {}).text();
}

void expect_error(const std::string& source, const std::string& part) {
  SCOPED_TRACE(source.substr(0, 200));
  EXPECT_THAT(error_of([&] { render(source); }), HasSubstr(part));
}

std::string times(int count, std::string_view text) {
  std::string result;
  while (count-- > 0) result += text;
  return result;
}

// Applies `step` to ns.x over and over.
std::string iterated(const std::string& start, const std::string& step) {
  return "{% set ns = namespace(x=" + start +
         ") %}{% for i in range(100000) %}{% set ns.x = " + step + " %}{% endfor %}";
}

TEST(Jinja, EqualsTransformers) {
  const OrderedJson cases = read_cases();
  ASSERT_FALSE(cases["working"].empty());
  for (const OrderedJson& pair : cases["working"]) {
    const auto source = pair[0].get<std::string>();
    SCOPED_TRACE(source);
    EXPECT_NO_THROW(
        EXPECT_EQ(render_file(source, cases["conversation"]), pair[1].get<std::string>()));
  }
}

TEST(Jinja, FailsWhereTransformersDoes) {
  const OrderedJson cases = read_cases();
  ASSERT_FALSE(cases["failing"].empty());
  for (const OrderedJson& entry : cases["failing"]) {
    const auto source = entry.get<std::string>();
    SCOPED_TRACE(source);
    EXPECT_THAT(error_of([&] { render_file(source, cases["conversation"]); }),
                HasSubstr("chat template"));
  }
}

TEST(Jinja, RefusesByNameAndLine) {
  expect_error("\n\n{% extends 'a' %}", "line 3: the tag 'extends' is not supported");
  expect_error("{# \n #}{{ 1 | wordwrap }}\n\n", "line 2: the filter 'wordwrap'");
  expect_error("{% if true %}\n{{ 1 is prime }}{% endif %}", "line 2: the test 'prime'");
  expect_error("{{ 'a\nb'\n.zfill(3) }}", "line 3: the method 'zfill'");
  expect_error("\n{{ lipsum() }}", "line 2: 'lipsum' is undefined");
  expect_error("{% for a in [] recursive %}{% endfor %}", "'recursive'");
  expect_error("{% macro m() %}{{ varargs }}{% endmacro %}", "'varargs'");
  expect_error("{{ dict(**a) }}", "'**'");
  expect_error("{{ '{:>3}'.format(1) }}", "{:>3}");
  expect_error("{{ [1] | select }}", "generator");
}

TEST(JinjaLimits, Syntax) {
  EXPECT_EQ(render("{{ " + times(50, "(") + "0" + times(200, "+1") + times(50, ")") + " }}"),
            "200");
  EXPECT_EQ(render("{{ 1" + times(5000, "~1") + " }}").size(), 5001);
  for (const char* opening : {"(", "[", "-", "not ", "f(", "a[", "1 if 1 else "}) {
    expect_error("{{ " + times(50000, opening) + " }}", "nesting is over the limit");
  }
  for (const char* link : {"+1", " or 1", "|int", ".a", "[0]", "()", " if 1"}) {
    expect_error("{{ a" + times(50000, link) + " }}", "chain of operations is over the limit");
  }
  expect_error(times(50000, "{% if 1 %}"), "nesting is over the limit");
  expect_error("{{ " + times(50000, "{1:") + times(50000, "}") + " }}",
               "nesting is over the limit");
  expect_error("{% set " + times(50000, "(") + " %}", "nesting is over the limit");
  expect_error(times(1 << 20, "ab"), "limit of 1 MiB");
}

TEST(JinjaLimits, Recursion) {
  expect_error("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion");
  expect_error("{% macro m(a=m()) %}{% endmacro %}{{ m() }}", "recursion");
  expect_error("{% macro m() %}{% for a in [1] if m() %}{% endfor %}{% endmacro %}{{ m() }}",
               "recursion");
  expect_error("{{ 'a' | map(" + times(9999, "'map',") + ") }}", "'map' is over the limit");
  expect_error(iterated("[]", "[ns.x]"), "nesting of a value");
  expect_error(iterated("[]", "{'a': ns.x}.get"), "nesting of a value");
  EXPECT_EQ(render(iterated("0", "namespace(next=ns.x)")), "");
  expect_error(
      "{% set ns = namespace() %}{% for a in [1] %}{% macro m() %}{{ a }}{% endmacro %}"
      "{% set ns.m = m %}{% endfor %}{{ ns.m() }}",
      "after its block has ended");
}

TEST(JinjaLimits, Size) {
  for (const std::string& source :
       {iterated("'a'", "ns.x + ns.x"), iterated("[1]", "[ns.x, ns.x]"),
        std::string("{{ 'ab' * 2 ** 62 }}"), std::string("{{ [1] * 2 ** 62 }}"),
        std::string("{{ '%99999999999s' % 1 }}"), std::string("{{ [1] | tojson(indent=2 ** 40) }}"),
        std::string("{% set a = 'a' * 99999 %}{{ a.replace('a', a) }}"),
        std::string("{% set a = 'a' * 99999 %}{% for i in a %}{{ a }}{% endfor %}")}) {
    expect_error(source, "limit of 64 MiB");
  }
}

TEST(JinjaLimits, Steps) {
  expect_error(iterated("0", "range(100000)[0]"), "steps");
  expect_error("{% set a = 'a' * 999999 %}{{ (a ~ 'b') in (a ~ a) }}", "steps");
  expect_error(
      "{% set a = 'a' * 999999 %}{% macro m(n) %}{{ a ~ a == 1 }}{{ n and m(n - 1) ~ m(n - 1) }}"
      "{% endmacro %}{{ m(60) }}",
      "steps");
}

TEST(JinjaLimits, Integers) {
  const std::string lowest = "{% set low = -9223372036854775807 - 1 %}";
  for (const std::string overflow : {"low - 1", "low + low", "low * 2", "-low", "low // -1",
                                     "low | abs", "3 ** 99", "1e30 | int", "9223372036854775808"}) {
    expect_error(lowest + "{{ " + overflow + " }}", "64 bits");
  }
  EXPECT_EQ(render(lowest + "{{ low % -1, 'ab'[low:], 'ab'[::low], [1][low], '' * -(low + 1),"
                            " range(-1, low, low) | list }}"),
            "(0, 'ab', 'b', Undefined, '', [-1])");
}

TEST(Jinja, MutatedTemplatesRenderOrGiveAnError) {
  const OrderedJson cases = read_cases();
  const OrderedJson& working = cases["working"];
  test::Mutator mutator;
  const auto pick = [&] { return working[mutator.below(working.size())][0].get<std::string>(); };
  for (int round = 0; round < 20000; ++round) {
    std::string source = pick();
    for (int edit = 0; edit <= round % 2; ++edit) source = mutator.splice(source, pick());
    if (valid_utf8_prefix(source) < source.size()) continue;
    mutator.attempt(source, [&] {
      try {
        const std::string text = render(source);
        EXPECT_EQ(valid_utf8_prefix(text), text.size()) << source;
      } catch (const Error& error) {
        EXPECT_STRNE(error.what(), "") << source;
        fail("{:?}", error.what());  // it may quote a newline, which is ChatTemplate's to remove
      }
    });
  }
  EXPECT_GT(mutator.accepted(), 1000);
  EXPECT_GT(mutator.refused(), 1000);
}

}  // namespace
}  // namespace pd
