import collections
import copy
import pickle
import tracemalloc

import pytest

from jax_ops.checkpoint.reading import Checkpoint
from jax_ops.text.assembly import tokenizer_settings
from jax_ops.text.tokenize.chat import ChatTemplate
from tests.fixtures import tokenizer_cases as cases

HELLO = [{"role": "user", "content": "Hello"}]
PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]


def load(files, folder):
    checkpoint = Checkpoint(cases.write(files, folder))
    return ChatTemplate(checkpoint, tokenizer_settings(checkpoint))


@pytest.fixture
def render(tmp_path):
    return lambda source, messages=HELLO: load(cases.case("llama", chat_template=source), tmp_path).render(messages)


@pytest.mark.parametrize("name", cases.CHATS)
def test_a_prompt_equals_transformers(name, tmp_path):
    files, messages = cases.CHATS[name]
    assert load(files, tmp_path).render(messages) == cases.recorded("chats")[name]


def test_a_copy_renders_the_same(tmp_path):
    files, messages = cases.CHATS["tokens in the map"]
    template = load(files, tmp_path)
    prompt = template.render(messages)
    assert pickle.loads(pickle.dumps(template)).render(messages) == copy.deepcopy(template).render(messages) == prompt


@pytest.mark.parametrize("expression", ["'<' + m.content + '>'", "'<' ~ m.content.strip() ~ '>'"])
def test_a_template_for_strings_gets_any_content_as_one(expression, render):
    messages = [{"role": "user", "content": PARTS}, {"role": "assistant", "content": None}, {"role": "assistant"}]
    assert render(f"{{% for m in messages %}}{{{{ {expression} }}}}{{% endfor %}}", messages) == "<a\nb><><>"


def test_parts_that_are_printed_as_a_list_are_a_warning(render):
    with pytest.warns(UserWarning, match='pass "content" as a string'):
        assert render("{{ messages[0].content }}", [{"role": "user", "content": PARTS}]) == str(PARTS)


@pytest.mark.parametrize(
    "message, fault",
    [
        ("Hello", 'a string "role"'),
        ({"content": "Hello"}, 'a string "role"'),
        ({"role": "user", "content": 7}, "a string, a list of text parts or None, got 7"),
        ({"role": "user", "content": [{"type": "image"}]}, "only parts with a string \"text\", got {'type': 'image'}"),
    ],
)
def test_a_bad_message_is_named(message, fault, render):
    with pytest.raises(ValueError, match=fault):
        render("{{ messages }}", [message])


class Counter(collections.UserDict):
    """A message that counts how often a template asks for its `tick`."""

    ticks = 0

    def __missing__(self, key):
        self.ticks += 1
        if self.ticks > 500_000:
            pytest.fail("the template was not stopped")
        return 0


TICK = "{% if messages[0].tick %}{% endif %}"
ENDLESS = {
    "nested ranges": "{% for a in range(99999) %}{% for b in range(99999) %}TICK{% endfor %}{% endfor %}",
    "nested texts": "{% set s = 'x' * 9999 %}{% for a in s %}{% for b in s %}TICK{% endfor %}{% endfor %}",
    "a loop's test": "{% for a in 'x' * 9999 %}{% for b in 'x' * 9999 if messages[0].tick %}{% endfor %}{% endfor %}",
    "a macro": "{% macro f(n) %}TICK{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(40) }}",
    "a recursive loop": "{% for a in 'ab' recursive %}TICK{{ loop('ab') if loop.depth < 40 }}{% endfor %}",
}


@pytest.mark.parametrize("name", ENDLESS)
def test_endless_work_ends_at_the_limit(name, render):
    message = Counter(HELLO[0])
    with pytest.raises(ValueError, match=r"exceeds the limit of 1,01\d,\d\d\d steps"):
        render(ENDLESS[name].replace("TICK", TICK), [message])
    assert message.ticks > 1000


@pytest.mark.parametrize(
    "work",
    ["s == t", "'y' in s", "s[1:]", "s + 'y'", "s ~ 'y'", "s.upper()", "s | title", "s is lower", "range(99999)"],
)
def test_a_step_on_a_large_value_counts_for_many(work, render):
    message = Counter(HELLO[0])
    start = "{% set s = 'x' * 500000 %}{% set t = 'x' * 500000 %}"
    with pytest.raises(ValueError, match=r"exceeds the limit of [\d,]+ steps"):
        render(f"{start}{{% for a in range(1000) %}}{TICK}{{% set result = {work} %}}{{% endfor %}}", [message])
    assert 0 < message.ticks < 250


def doubled(expression, then=""):
    start = "{% set ns = namespace(x='x') %}"
    return f"{start}{{% for a in range(25) %}}{{% set ns.x = {expression} %}}{{% endfor %}}{then}"


HUGE_EXPRESSIONS = [
    "'x' * 10**7 * 3",
    "3 * 10**7 * 'x'",
    "[0] * 10**7",
    "['x' * 9999] * 9999",
    "9 ** (9 ** 8)",
    "1 | round(-30000000)",
    "'x' | center(30000000)",
    "['x'] | map('center', 30000000) | list",
    "range(9999) | map('center', 9999) | list",
    *(f"'x'.{method}(30000000)" for method in ("center", "ljust", "rjust", "zfill")),
    "(1).to_bytes(30000000, 'big')",
    "('\n' * 9999) | indent(9999, blank=true)",
    "('\t' * 9999).expandtabs(9999)",
    "range(9999) | join('x' * 9999)",
    "range(9999) | select | join(d='x' * 9999)",
    "('x' * 9999).join(range(9999) | map('string'))",
    "('x' * 9999).replace('', 'y' * 9999)",
    "('x' * 9999) | replace(new='y' * 9999, old='x')",
    "('x' * 9999).translate({120: 'y' * 9999})",
    "('x ' * 9999) | wordwrap(1, wrapstring='y' * 9999)",
    "[1] | batch(10**7, 0) | list",
    "[1] | slice(10**7, 'x' * 999) | list",
    "([[0] * 9] * 20000) | sum(start=[])",
    "'%30000000s' % 'x'",
    "'%(a).30000000f' % {'a': 1}",
    "'%*s' % (30000000, 'x')",
    "('%(a)s' * 9999) % {'a': 'x' * 9999}",
    "'%30000000s' | format('x')",
    "'%30000000d' is odd",
    "'{:30000000}'.format('x')",
    "'{:{}{}}'.format('x', 3000, '0000')",
    "'{a:30000000}'.format_map({'a': 'x'})",
    "('{0}' * 9999).format('x' * 9999)",
    "[1] | tojson(indent=30000000)",
    "range(9999) | list | tojson(separators=('x' * 9999, ':'))",
    "strftime_now('%999Y' * 30000)",
]
HUGE = [
    "{{ 'x' * 10**7 }}",
    *(f"{{{{ {expression} }}}}" for expression in HUGE_EXPRESSIONS),
    doubled("ns.x + ns.x"),
    doubled("ns.x ~ ns.x"),
    doubled("[ns.x, ns.x] | join"),
    *(
        doubled("(ns.x, ns.x, 'x' * 99)", f"{{{{ {use} }}}}")
        for use in ("ns.x", "ns", "{ns.x: 1} | length", "{}[ns.x]")
    ),
    "{% set ns = namespace(x=3) %}{% for a in range(25) %}{% set ns.x = ns.x * ns.x %}{% endfor %}",
    "{% macro f(s, n) %}{% set t %}{{ s }}{{ s }}{% endset %}{{ f(t, n - 1) if n }}{% endmacro %}{{ f('x', 25) }}",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "{% for a in range(99999) %}" + "x" * 300 + "{% endfor %}",
    "{% filter center(30000000) %}x{% endfilter %}",
]


@pytest.mark.parametrize("source", HUGE, ids=lambda source: source[-70:])
def test_a_huge_value_is_refused_before_it_is_made(source, render):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"chat template: it exceeds the limit of [\d,]+ \w+"):
            render(source)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8e6


def test_the_limits_grow_with_the_conversation(render):
    source = (
        "{% set ns = namespace(text='') %}{% for m in messages %}"
        "{% for later in messages[loop.index:] %}{% if later.role == 'tool' %}!{% endif %}{% endfor %}"
        "{% set ns.text = ns.text + m.content | trim %}{% endfor %}{{ ns.text }}"
    )
    assert render(source, [{"role": "user", "content": "x" * 4000}] * 500) == "x" * 2_000_000
