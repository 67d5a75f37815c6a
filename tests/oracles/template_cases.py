"""Small templates that each show one part of Jinja, and the conversation that they are given."""

CONVERSATION = {
    "messages": [
        {"role": "system", "content": " Be brief.\n"},
        {"role": "user", "content": "Où est le 🦉?"},
        {"role": "assistant", "content": None, "tool_calls": [{"f": {"name": "find", "n": 2}}]},
        {"role": "user", "content": "東京"},
    ],
    "data": {"z": 1, "a": [1.0, None, True, 'é"\n\x01\x7f🦉'], "items": {}, "e": []},
    "huge": 2**64 - 1,
    "padded": "\u3000\xa0 a  b\u2003c\x1c\n",
}

# Each is printed with {{ }}.
EXPRESSIONS = r"""
none, true, False, 1_000, 0x1f, 0b11, 1.0, 1e15, 1e16, 1e-4, 1.5e-5, 0.1 + 0.2, -0.0, huge
data, (), (1,), [missing], {1: 2, 'a': {'b': (3, 4)}, 1.0: 5}, padded
["it's", 'say "x"', 'both \' "', '\\ \t \x00 \u200b \U0001F989 \101 \q', 'a' "b"]
7 // 2, -7 // 2, 7 % -3, -7 % 3, 7 / 2, 2 ** 62, 2 ** -1, 7.5 // -2, -7.5 % 2, 5 % -1
1 + 2 * 3 - 4, 2 ** 3 ** 2, -2 ** 2, 2 * 3 ~ 4, true + true, +1, - - 1, -1 | abs
'ab' * 2, 2 * [1], 'a' * -1, [1] + [2], (1,) + (2,), 'a' ~ none ~ missing ~ [1]
1 < 2 < 3, 3 > 2 > 2, 1 == 1.0 == true, 'é' > 'z', [1, 2] <= [1, 3], (1,) == [1], 2 >= 2
{'a': 1, 'b': 2} == {'b': 2, 'a': 1}, missing == nothing, missing == none, '1' != 1
'ù' in 'où', 'z' in data, 2 not in [1], 1 in missing, not 1 in [1], not 0 and 2, '' or 0 or []
1 if 0 else 2 if 0 else 3, ('x' if false) is defined, (1 | no_such_filter if false else 2)
messages[1].content[-2], messages.0.role, messages[-1]['content'] | length, messages[9]
'añ🦉bc'[1:], 'añ🦉bc'[::-1], 'añ🦉bc'[-2::-2], 'añ🦉bc'[1:4:2], 'abc'[5:], 'abc'[:-9]
[1, 2, 3, 4][1:-1], [1, 2, 3][::-1], [1, 2, 3][none:2], (1, 2, 3)[::9], [1, 2][9:-9:-1]
data['items'], data.items is callable, data.nope is defined, none.x is undefined, data[[1]]
missing | length, missing | list, missing ~ '', missing | items | list, missing | trim
data | tojson, huge | tojson, {1: none, none: (1,)} | tojson, '<&>' | tojson
data | tojson(indent=2)
data | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':'))
[[1], {}] | tojson(indent='\t'), [1] | tojson(indent=0)
padded | trim, padded.lstrip(), padded.rstrip(), 'éaèé'.strip('é'), 'xax' | trim('x')
padded.split(), padded.split(none, 1), padded.rsplit(none, 1), ''.split(), ''.split(',')
'a,b,,c'.split(','), 'a<>b<>c'.split('<>', 1), 'a<>b<>c'.rsplit('<>', maxsplit=1)
'a=b=c'.partition('='), 'a=b=c'.rpartition('='), 'a'.partition('='), 'a'.rpartition('=')
'a\r\nb\n\nc\u2028d'.splitlines(), 'a\r\nb\n'.splitlines(true), '-'.join(['a', 'b'])
'abc'.startswith(('x', 'ab')), 'abc'.endswith('bc'), 'abc'.startswith('b', 1)
'éaéa'.find('a'), 'éaéa'.find('a', 2), 'éaéa'.rfind('é'), 'a'.find('b'), 'aaaa'.count('aa')
'aaa'.replace('a', 'bb', 2), 'é🦉'.replace('', '-'), 121 | replace(1, 3), 'ab'.index('b')
'abc'.removeprefix('a').removesuffix('c'), 'a'['upper'](), [1, 2, 1].count(1), [4, 5].index(5)
'straße é' | upper, 'ΟΔΟΣ İ' | lower, 'éCOLE x' | capitalize, "it's a-b" | title, "it's".title()
'12'.isdigit(), ''.isdigit(), 'é'.isalpha(), 'a1'.isalnum(), ' '.isspace(), 'A1'.isupper()
data.get('z'), data.get('q'), data.get('q', 2), data.keys() | list, data.values() | length
{'b': 1, 'a': 2}.items() | list, {'b': 1} | items | list, data.copy() == data, data | first
'%s|%5d|%-4s|%05.1f|%r|%x|%%|%.2s|%+d' % (none, 42, 'é', -2.25, 'a', 255, 'éèà', 1)
'%(a)s' % {'a': 1}, '%s' % [1], '%s-%s' | format(1, 2), '%(k)s' | format(k=3), '%g' % 1e-5
'{} {{}} {}'.format(1, 'a'), '{1}{0}{k}'.format('a', 'b', k=none)
missing | default('d'), none | default('d'), '' | d('d', true), 0 | default(boolean=true)
'12' | int, ' 1.9 ' | int, 'x' | int(7), -2.7 | int, none | int, '0xff' | int(base=16)
'1e2' | float, 2.5 | round, 2.675 | round(2), 3 | round, 2.1 | round(0, 'ceil')
2.99 | round(1, 'floor'), -0.1 | round(0, 'ceil')
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true), 'a\n\nb' | indent('> ', blank=true)
'"' + '<' | safe + '&', ('<' | safe) ~ '<', '<a href="x">' | e | e, [1] | string
messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | join('/')
messages | rejectattr('content') | list | length, messages | selectattr('tool_calls') | first
messages | map(attribute='tool_calls.0.f', default={'n': 0}) | map(attribute='n') | first
[0, 1, 2, 3] | select | list, [1, 2, 3] | reject('odd') | list, [1, 2] | select('>', 1) | list
none | select | list, ['a'] | map('replace', 'a', 'b') | list, 'yes' if [] | select else 'no'
messages | join(',', attribute='role'), [1, none] | join, 'añb' | list, 'añb' | reverse, 'añ' | last
['b', 'A', 'a', 'B'] | sort, ['b', 'A', 'a'] | sort(true, true), ['a', 'A', 'b'] | unique | list
[{'a': 1, 'b': 2}, {'a': 1, 'b': 1}] | sort(attribute='a,b'), [1, 2] | reverse | list
{'b': 1, 'A': 2} | dictsort, {'b': 1, 'a': 2} | dictsort(by='value', reverse=true)
[2, 3, 1] | min, ['a', 'B'] | max, [] | max, [1, 2.5] | sum, [] | first, [1, 2] | last
range(3) | list, range(5, 0, -2) | list, range(4)[1:] | list, dict({'a': 1}, b=2), dict([(1, 2)])
[1, true, 1.0, 'a', none, [], {}, missing] | select('number') | list, true is integer, 1 is true
[1, 'a', none, [], {}, missing] | select('iterable') | list, {} is sequence, {} is mapping
6 is divisibleby 3, 2 is even, 1 is in [1], none is sameas none, 'a' is lower, 1 is not string
1 is ne 2, 1.0 is float, false is boolean, false is false, strftime_now is defined, tools is none
strftime_now('%Y-%m-%d %b %% %f%z') | length, documents, add_generation_prompt
"""

STATEMENTS = [
    "a\n  {% if true %}\n  b\n  {% endif %}\n\t{# note #}\n  {{ 'c' }}\n"
    "d {% if 1 %} e{% endif %}\n\n",
    "a \n {%- if true -%} \n b \u3000{{- 'c' -}}\xa0\n d {#- note -#} e {%- endif %}",
    "  {%+ if true +%}\n a {{+ 1 }}  {% endif %}\n  {#+ note +#}\nb\r\nc\rd { } %} #}",
    " {% raw %}\n{{ a }} {% if %}\n  {% endraw %}\nb {%- raw -%} c {%- endraw -%} d",
    "{{ '}}' }}{{ {'a': {'b': 1}}}}{{ 'a\nb' }}{% set größe = 1 %}{{ größe }}",
    "{% for n in range(4) %}{% if n == 0 %}a{% elif n == 1 %}b{% elif n == 2 %}c{% else %}d"
    "{% endif %}{% endfor %}",
    "{% for c in 'abcd' if c != 'b' %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0,"
    " loop.first, loop.last, loop.length, loop.previtem, loop.nextitem, loop.depth }}{% endfor %}",
    "{% for n in 1, 1, 2 %}{{ loop.cycle('a', 'b') }}{{ loop.changed(n) }}{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy')] %}{{ a, b, c }}{% endfor %}"
    "{% for k in data %}{{ k }}{% endfor %}",
    "{% for a in missing %}x{% else %}empty{% endfor %}{% for a in [1] %}x{% else %}y{% endfor %}",
    "{% for n in range(9) %}{% if n is odd %}{% continue %}{% elif n > 4 %}{% break %}{% endif %}"
    "{{ n }}{% endfor %}{% for n in [1] %}{% break %}{% else %}else{% endfor %}",
    "{% for a in 'ab' %}{% set outer = loop %}{% for b in 'cd' %}{{ outer.index, loop.index }}"
    "{% endfor %}{% endfor %}{{ a is defined, loop is defined }}",
    "{% set n = 0 %}{% for a in 'ab' %}{% set n = n + 1 %}{{ n }}{% endfor %}{{ n }}"
    "{% if true %}{% set n = 5 %}{% endif %}{{ n }}",
    "{% set ns = namespace(sum=0) %}{% for n in range(9) if ns.sum < 5 %}"
    "{% set ns.sum = ns.sum + n %}{% endfor %}{{ ns.sum, ns['sum'], ns.other }}",
    "{% set ns = namespace() %}{% set ns.me = [ns] %}{{ ns.me[0].me[0] == ns }}",
    "{% set odd = [1, 2, 3] | select('odd') %}{{ odd | first }}{{ odd | list }}{{ odd | list }}",
    "{% set a, b = 1, 2 %}{% set t | trim | upper %} x{% set a = 3 %}{{ a }} {% endset %}"
    "{{ t, a }}",
    "{% filter replace('a', 'b') | upper %}a{{ 'a' }}{% endfilter %}",
    "{% set a = 1 %}{% with a = 2, b = a %}{{ a, b }}{% endwith %}{{ a, b }}",
    "{% generation %}\n{% set a = 1 %}{{ messages[1].role }}{% endgeneration %}{{ a }}",
    "{% macro m(a, b=a ~ '!', c=none) %}{{ a, b, c }}{% endmacro %}{{ m(1) + m(c=3, a=2) + m() }}",
    "{% macro m() %}{{ late, n }}{% set late = 0 %}{% endmacro %}{% set late = 1 %}"
    "{% for n in [2] %}{{ m() }}{% endfor %}{{ late }}",
    "{% macro down(n) %}{% if n %}{{ n }}{{ down(n - 1) | trim }}{% endif %}{% endmacro %}"
    "{{ down(60) }}",
    "{% if false %}{{ 1 | no_such_filter }}{% endif %}ok",
]

# transformers raises an error for each of these.
FAILURES = r"""
{{ missing.a }}
{{ missing + 'a' }}
{{ missing() }}
{{ missing | tojson }}
{{ missing | int }}
{{ 'a' + messages[2].content }}
{{ 'a' in messages[2].content }}
{{ messages[2].content.strip() }}
{{ messages[2].content | length }}
{{ messages[2].content[1:] }}
{% for a in none %}{% endfor %}
{{ 1 < 'a' }}
{{ 1 // 0 }}
{{ [1][::0] }}
{{ {[1]: 2} }}
{{ messages.append(1) }}
{{ data.update({}) }}
{{ messages | select | length }}
{{ data.items() | tojson }}
{{ 'a'.split('') }}
{{ '' | trim(1) }}
{{ messages | unique | list }}
{{ (1, 2).copy() }}
{{ '%s %s' % 1 }}
{{ '%s' % (1, 2) }}
{{ range(100001) | length }}
{{ 'a' | trim(1, 2) }}
{% set a, b = [1] %}
{% set data.z = 1 %}
{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}
{% macro m(a) %}{% endmacro %}{{ m(1, a=2) }}
{{ raise_exception('no') }}
{% for a in [] %}{{ 1 | no_such_filter }}{% endfor %}
{{ 1 is no_such_test }}
{% break %}
{% if true %}
{% endif %}
{% for a in [] %}{% endif %}
{{ 1 + }}
{{ 1 2 }}
{{ (1 }}
{{ 'a }}
{{ '\x1' }}
{{ dict(a=1, 2) }}
{# a
{% raw %}a
"""

WORKING = ["{{ " + line + " }}" for line in EXPRESSIONS.strip().splitlines()] + STATEMENTS
FAILING = FAILURES.strip().splitlines()
