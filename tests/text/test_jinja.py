"""The template language against jinja2."""

import re
import struct
from copy import deepcopy
from itertools import product
from math import isfinite
from random import Random

import pytest

from text_driver import Refused, outcome, reference_template

VALUES = [
    *(None, True, False, 0, 2, -3, 2.5, -0.75),
    *("", "a", "12", " -1.5e1 ", "\u3000Éa ß,b\r\n\n c,\x1f", "it's \"\\\x00\xa0\u200b🌾"),
    *([], [2, 0, 1.5], ["b", "A", "a"], [{"a": 2, "b": [1]}, {"a": 1}], {}, {"b": 1, "a": None, "items": "x"}),
]
UNDEFINED = object()


def lines(text):
    return [line.strip() for line in text.strip().splitlines()]


# Each is tried with every value for x.
UNARY = lines(r"""
    x; [x]; (x,); {'k': x}; -x; not x; x.a; x.0; x.0.a; x['items'] is string
    x[-1]; x[9]; x[1:]; x[:-1]; x[::-1]; x[-9:9:2]
    x|abs; x|capitalize; x|upper; x|lower; x|trim; x|trim(' a'); x|string; x|safe; x|length; x|list; x|first
    x|list|last; x|int; x|int(7); x|float; x|default('d'); x|d('d', true); x|join; x|join(', ', attribute='a')
    x|indent; x|indent(2, true); x|indent('>', blank=true); x|replace('a', 1); x|replace('', '-', 2); x|replace('', '-')
    x|tojson; x|tojson(indent=2); x|tojson(ensure_ascii=true); x|tojson(separators=(',', ':'), sort_keys=true)
    x|items|list; x|dictsort; x|sort; x|sort(reverse=true); x|sort(attribute='a'); x|reverse|list; x|unique|list
    x|min; x|max; x|map('upper')|list; x|map(attribute='b.0', default=9)|list; x|map('replace', 'a', 'z')|join
    x|select|list; x|reject('string')|list; x|selectattr('a', 'equalto', 1)|list; x|rejectattr('b', 'defined')|list
    x|list|select('none') and 1; x|list|select|length; x|select('in', [0, 'a'])|list; x|select('gt', 1)|list
    x is defined; x is undefined; x is none; x is not none; x is boolean; x is true; x is false; x is integer
    x is float; x is number; x is string; x is mapping; x is iterable; x is sequence; x is in [2, 'a']; x is eq 2
    x is odd; x is even; x is divisibleby(3); x is le 2; x is ge 2; x is lt 2; x is ne 2
    x.strip(); x.lstrip(); x.rstrip(',\x1f'); x.split(); x.split(','); x.split(none, 1); x.split(',', maxsplit=1)
    x.rsplit(none, 1); x.rsplit(',', 1); x.split(''); x.splitlines(); x.startswith('a'); x.endswith(('2', ' '))
    x.upper(); x.lower(); x.capitalize(); x.replace('a', 'bb'); x.find('a'); '-'.join(x)
    x.get('a'); x.get('z', 3); x.keys()|list; x.values()|list; x.items()|list; x.items is string; x.append(1)
    range(x)|list; range(5, x, -2)|list; dict(a=x); namespace(a=x).a; 1 if x; 1 if x else 2 if x is none else 3
""")

# Each is tried with every pair of values.
BINARY = lines("""
    x + y; x - y; x * y; x / y; x // y; x|float % y; x|int % y; x ~ y; x == y; x != y; x < y; x <= y; x > y; x >= y
    x in y|list; 'a' in y; x not in 'a12'; x and y; x or y; x[y]; 'héllo'[x:y]; [1, 2, 3][x::y]; -3 < x <= y
""")

TEMPLATES = lines(r"""
    {{ 1 + 2 * 3 - 4 / 8 }} {{ 2 * 3 ~ 4 }} {{ -2|abs }} {{ not 1 == 2 }} {{ 1 or 0 and 0 }} {{ 7 - 2 - 1 }} {{ --1 }}
    {{ 'a' + 'b'|upper }} {{ not 1 is string }} {{ 1e3 }} {{ 1.5E-7 }} {{ () }} {{ (1, 2) == [1, 2] }} {{ [1, 2,] }}
    {{ 'a' "b" '\n\t\\\'\q\x41\u00e9\U0001F33E\101\0' }} {{ '}}' }} {{ '%}' }} {{ {'a': {'b': 1}} }} {{ [[7]].0.0 }}
    {{ {1: 2, none: 3, 1.0: 4}|tojson }} {{ {'a': [], 'b': {}}|tojson(indent=0) }} {{ [1e308 * 10]|tojson }}
    {% for i in 'aéc' %}{{ [loop.index, loop.index0, loop.revindex, loop.revindex0, loop.length] }}{% endfor %}
    {% for i in [1, 2, 3] %}{{ [loop.first, loop.last, loop.previtem, loop.nextitem, loop.depth] }}{% endfor %}
    {% for i in range(9) if i is odd %}{{ i }}/{{ loop.length }}{{ ',' if not loop.last }}{% endfor %}
    {% set n = namespace(on=true) %}{% for i in range(5) if n.on %}{{ i }}{% set n.on = i < 2 %}{% endfor %}
    {% for i in range(9) %}{% if i == 1 %}{% continue %}{% elif i == 4 %}{% break %}{% endif %}{{ i }}{% endfor %}
    {% for i in [] %}a{% else %}b{% endfor %}{% for i in [1] %}c{% else %}d{% endfor %}
    {% for i in [1] %}{% break %}{% else %}b{% endfor %}
    {% for a in [1, 2] %}{% for b in 'xy' %}{{ loop.index }}{% break %}{% endfor %}{{ loop.index }}{% endfor %}
    {% for k, v in {'a': 1}.items() %}{{ k }}{{ v }}{% endfor %}{% for (a, b) in ['xy'] %}{{ b }}{% endfor %}
    {% set a = 1 %}{% for i in [1, 2] %}{{ a }}{% set a = a + 1 %}{{ a }}{% endfor %}{{ a }}{{ i }}
    {% for i in [1, 2] %}{% if i == 1 %}{% set a = 5 %}{% endif %}{{ a is defined }}{% endfor %}
    {% if 0 %}a{% elif '' %}b{% else %}{% set c = 3 %}{% endif %}{{ c }}{% set a, b = [1, 2] %}{{ b }}
    {% set a %} x{% set b = 1 %}{{ b }} {% endset %}[{{ a|trim }}{{ b }}]
    {% macro m(a, b=a ~ '!', c=none) %}{{ [a, b, c] }}{% endmacro %}{{ m(1) }}{{ m(1, c=2) + m() }}{{ m(b=0, a=3) }}
    {% macro m() %}{{ i }}{{ g }}{% set g = 0 %}{% endmacro %}{% set g = 7 %}{% for i in [1] %}{{ m() }}{% endfor %}
    {% macro m(n) %}{{ n }}{{ m(n - 1) if n }}{% endmacro %}{{ m(50) }}
    {% set n = namespace({'a': []}) %}{% macro m() %}{% set n.a = n.a + [1] %}{% endmacro %}{{ m() ~ m() }}{{ n.a }}
    {% set n = namespace() %}{% set n.n = n %}{% set n.a = 1 %}{{ n.n.n['a'] }}
    {% set n = namespace() %}{% for i in 'ab' if i %}{% set n.l = loop %}{% break %}{% endfor %}{{ n.l.index }}
    {{ strftime_now('%Y')|length }}{{ strftime_now('%%') }}
""")


def expressions(rows):
    return [expression for row in rows for expression in row.split("; ")]


def check(driver, source, variable_sets):
    """Returns how many of the renderings succeeded."""
    reference, rendered = reference_template(source), 0
    for variables in variable_sets:
        defined = {name: value for name, value in variables.items() if value is not UNDEFINED}
        expected = outcome(reference.render, **deepcopy(defined))  # Its `indent` appends to a list before it fails.
        assert outcome(driver.render, source, failure=Refused, **defined) == expected, (source, defined)
        rendered += expected is not None
    return rendered


@pytest.mark.parametrize("expression", expressions(UNARY))
def test_expression_of_one_value(driver, expression):
    rendered = check(driver, "{{ " + expression + " }}", [{"x": x} for x in [*VALUES, UNDEFINED]])
    assert rendered > 0 or expression in ("x.append(1)", "x.split('')", "x|list|select|length")


@pytest.mark.parametrize("expression", expressions(BINARY))
def test_expression_of_two_values(driver, expression):
    pairs = [{"x": x, "y": y} for x, y in product([*VALUES, UNDEFINED], repeat=2)]
    assert check(driver, "{{ " + expression + " }}", pairs) > 0


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("source", TEMPLATES)
def test_template(driver, source):
    assert check(driver, source, [{}]) == 1


def test_floats_print_as_in_python(driver):
    rng = Random(1)
    floats = [struct.unpack("d", rng.randbytes(8))[0] for _ in range(1000)]
    floats += [digits * 10.0**exponent for digits in (1, 1.5, 1 / 3) for exponent in range(-20, 25)]
    assert check(driver, "{{ x }}{{ x|tojson }}", [{"x": list(filter(isfinite, floats))}]) == 1


def test_white_space_control(driver):
    rng = Random(2)

    def space():
        return "".join(rng.choices([" ", "\t", "\n", "\n", "\r\n", "\r", "\xa0", "a"], k=rng.randrange(4)))

    def tag():
        left, right = rng.choice(["", "", "-", "+"]), rng.choice(["", "", "-", "+"])
        value = "{{" + left + " 1 " + right.strip("+") + "}}"
        return rng.choice([value, "{%" + left + " set a = 1 " + right + "%}", "{#" + left + " c " + right + "#}"])

    for _ in range(1000):
        assert check(driver, space() + "".join(tag() + space() for _ in range(3)), [{}]) == 1


def test_generation_tags_only_mark_text(driver):
    assert driver.render("a{% generation %}b{% endgeneration %}c") == "abc"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% include 'a' %}", "the tag 'include' is not supported"),
        ("{{ 1|wordwrap }}", "the filter 'wordwrap' is not supported"),
        ("{{ 1 is escaped }}", "the test 'escaped' is not supported"),
        ("{{ 'a'.zfill(3) }}", "'zfill' is undefined or not supported"),
        ("{{ '%d' % 1 }}", "formatting a string with % is not supported"),
        ("{{ 2 ** 3 }}", "found '**'"),
        ("{% for a in b recursive %}{% endfor %}", "a recursive loop is not supported"),
        ("{% for a in b %}{% macro m() %}{% endmacro %}{% endfor %}", "a macro inside a loop"),
        ("{% if a %}", "expected 'endif', found the end of the template"),
        ("{% endfor %}", "unexpected 'endfor'"),
        ("{% break %}", "'break' is not in a loop"),
        ("{{ a\n\n", "'{{' is not closed"),
        ("{{ 'a\n\n }}", "a string is not closed"),
        ("{# a", "a comment is not closed"),
        ("{{ a ? b }}", "unexpected '?'"),
        (r"{{ '\ud800' }}", "not a character"),
        ("{{ a.b }}", "cannot read 'b' of undefined 'a'"),
        ("{{ 'a' + none }}", "cannot add a string and none"),
        ("{{ 'a'|trim(x=1) }}", "'trim' has no parameter 'x'"),
        ("{% set a, b = [1] %}", "cannot unpack 1 values into 2 names"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ range(100001) }}", "more than 100000 items"),
        ("{{ 'ab' * 1000000000000 }}", "too large"),
        ("{{ 9999999999999999999 * 9999999999999999999 * 9 }}", "too large"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "too deeply"),
        ("{% set n = namespace() %}{% for i in range(999) %}{% set n.a = [n.a] %}{% endfor %}", "nested more than"),
        pytest.param("{{ " + "(" * 100_000 + " }}", "too deeply", id="brackets"),
        pytest.param("{{ " + "not " * 100_000 + " }}", "too deeply", id="nots"),
        pytest.param("{{ a" + ".b" * 100_000 + " }}", "nested more than", id="attributes"),
        pytest.param("{% if a %}" * 100_000, "too deeply", id="blocks"),
    ],
)
def test_errors_name_the_cause_and_the_line(driver, source, message):
    with pytest.raises(Refused, match=f"line 3: .*{re.escape(message)}"):
        driver.render("{# one\n#}{{ 'two' -}}\n" + source)
