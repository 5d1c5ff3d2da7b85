"""Turns a chat into a prompt. A template is a stranger's code, so it runs in Jinja's sandbox."""

import json
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...engine_builder.errors import first_line
from .errors import RequestError, quoted


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: object) -> NoReturn:
    raise ValueError(message)


def _json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape HTML and sort the keys."""
    allowed = {key: options[key] for key in options.keys() & {"indent", "separators", "sort_keys"}}
    return json.dumps(value, ensure_ascii=ensure_ascii, **allowed)


class ChatTemplate:
    """It offers a template what transformers does. Threads may share one."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._given = {**special_tokens, "tools": None, "documents": None}
        self._given["add_generation_prompt"] = True

    def render(self, messages: Sequence[Mapping[str, str]], variables: Mapping[str, Any]) -> str:
        """`variables` are the template's own switches, such as `enable_thinking`."""
        given = {**self._given, "messages": messages}
        if taken := variables.keys() & given.keys():
            raise RequestError(
                f"'chat_template_kwargs' has {quoted(min(taken))}, which the server sets; leave "
                "it out"
            )
        try:
            return self._template.render({**variables, **given})
        # A template's expressions can raise anything.
        except Exception as error:
            raise RequestError(
                f"the model's chat template failed on these messages: {quoted(first_line(error))}; "
                "change them, or send a prompt to /v1/completions"
            ) from None

    @cached_property
    def _template(self) -> Template:
        """Compiled at its first use, so that a broken one leaves `/v1/completions` working."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _json
        functions = {"raise_exception": _refuse, "strftime_now": time.strftime}
        return environment.from_string(self._source, functions)
