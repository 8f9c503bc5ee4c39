"""Chat templates: the Jinja programs that turn a conversation into the text that a model was trained on."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from litmodel.errors import LitModelError
from litmodel.text import tokenizer_chatglm
from litmodel.text.tokenizer_files import read_object, read_text

if TYPE_CHECKING:
    from jinja2 import Template

Messages = Sequence[Mapping[str, Any]]


def read_chat_template(folder: Path) -> str | None:
    """A folder's chat template. An adapter's may have one and no tokenizer."""
    if (path := folder / "chat_template.jinja").exists():
        template: Any = read_text(path)
    else:
        template = read_object(folder / "tokenizer_config.json").get("chat_template")
    if isinstance(template, list):  # the others are for tool use and the like
        template = {entry["name"]: entry["template"] for entry in template}
    if isinstance(template, dict):
        template = template.get("default")
    return tokenizer_chatglm.prompt_format(folder, template) if tokenizer_chatglm.is_in(folder) else template


def render(template: str, messages: Messages, **variables: Any) -> str:
    _check(messages)
    try:
        return _compile(template).render(variables, messages=messages, tools=None, documents=None)
    except LitModelError:
        raise
    except Exception as error:  # a template is a program, and can fail in any way
        raise LitModelError(f"The model's chat template failed: {type(error).__name__}: {error}") from error


def _check(messages: Messages) -> None:
    example = '{"role": "user", "content": "Hello"}'
    if not isinstance(messages, list | tuple) or not messages:
        raise LitModelError(f"A conversation is a list of one or more messages, such as [{example}].")
    for number, message in enumerate(messages, start=1):
        if not (isinstance(message, Mapping) and all(isinstance(message.get(k), str) for k in ("role", "content"))):
            raise LitModelError(f"Message {number} needs a role and a content that are strings, as in {example}.")


@lru_cache(maxsize=8)
def _compile(source: str) -> "Template":
    """A template is a stranger's code, so it runs in a sandbox, with the helpers that `transformers` gives it."""
    from jinja2.ext import Extension, loopcontrols
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """{% generation %} marks the assistant's text for training, and renders as what it encloses."""

        tags = {"generation"}

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def raise_exception(message: str) -> NoReturn:
        raise LitModelError(f"The model's chat template refuses these messages: {message}")

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own would escape for HTML

    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols])
    sandbox.filters["tojson"] = tojson
    sandbox.globals.update(raise_exception=raise_exception, strftime_now=lambda form: datetime.now().strftime(form))
    return sandbox.from_string(source)
