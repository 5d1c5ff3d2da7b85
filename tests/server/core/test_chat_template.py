import pytest
from support.models.text_tasks import byte_tokenizer

from serrate.server.core.chat_template import ChatTemplate
from serrate.server.core.errors import RequestError

CHAT = [{"role": "user", "content": "<é> {{ 7 }}\n"}, {"role": "assistant", "content": "b & a"}]


@pytest.mark.parametrize(
    "source",
    [
        "{{ bos_token }}\n{% for m in messages %}\n  {% if m.role %}\n{{ m.content }}\n"
        "  {% endif %}\n{% endfor %}\n",
        "{{ messages | tojson }}{{ messages[0] | tojson(indent=2, sort_keys=true) }}",
        "{% for m in messages %}{{ m['role'] }}{% break %}{% endfor %}",
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}",
        "{% set n = namespace(i=0) %}{% for m in messages %}{% set n.i = n.i + 1 %}{% endfor %}"
        "{{ n.i }}",
        "{{ tools is none }} {{ documents }} {{ add_generation_prompt }} {{ think }} {{ absent }}",
        "{{ strftime_now('%Y') | length }}",
    ],
)
def test_it_renders_as_transformers_does(source):
    tokenizer = byte_tokenizer(64)
    expected = tokenizer.apply_chat_template(
        CHAT, chat_template=source, tokenize=False, add_generation_prompt=True, think=False
    )
    template = ChatTemplate(source, tokenizer.special_tokens_map)
    assert template.render(CHAT, {"think": False}) == expected


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% for %}", "Expected an expression"),
        ("{{ 1 / 0 }}", "division by zero"),
    ],
)
def test_a_template_that_is_unsafe_or_broken_gives_an_error(source, words):
    with pytest.raises(RequestError, match=words):
        ChatTemplate(source, {}).render(CHAT, {})
