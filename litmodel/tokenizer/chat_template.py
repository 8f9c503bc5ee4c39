"""Chat templates: the Jinja programs that turn a conversation into the text that a model was trained on."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from litmodel.errors import LitModelError
from litmodel.files import read_json, read_text
from litmodel.tokenizer import chatglm

if TYPE_CHECKING:
    from jinja2 import Template

Messages = Sequence[Mapping[str, Any]]

_EXAMPLE = '{"role": "user", "content": "Hello"}'


def read_chat_template(folder: Path) -> str | None:
    """A folder's chat template. An adapter's may have one and no tokenizer."""
    if (path := folder / "chat_template.jinja").exists():
        template: Any = read_text(path)
    else:
        template = read_json(folder / "tokenizer_config.json", optional=True).get("chat_template")
    if isinstance(template, list):  # the others are for tool use and the like
        template = {entry["name"]: entry["template"] for entry in template}
    if isinstance(template, dict):
        template = template.get("default")
    return chatglm.prompt_format(folder, template) if chatglm.is_in(folder) else template


class BadMessage(LitModelError):
    """`field` is the one at fault, "role" or "content". Each caller says so in its own terms."""

    def __init__(self, field: str) -> None:
        super().__init__(f"The message's {field} is not valid.")
        self.field = field


def read_message(message: Any, roles: Mapping[str, str] | None = None) -> dict[str, Any]:
    """One message, from Python, a file or a client, as templates take it: its role and its content are strings.

    `roles` maps the names that are allowed to the template's own. Without it, any role is passed on.
    """
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(role, str) or (roles and role not in roles):
        raise BadMessage("role")
    content = message.get("content")
    if isinstance(content, list) and all(map(_is_text_part, content)):  # OpenAI's content parts
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise BadMessage("content")
    return {**message, "role": roles[role] if roles else role, "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def render(template: str, messages: Messages, **variables: Any) -> str:
    if not isinstance(messages, list | tuple) or not messages:
        raise LitModelError(f"A conversation is a list of one or more messages, such as [{_EXAMPLE}].")
    checked = []
    for number, message in enumerate(messages, start=1):
        try:
            checked.append(read_message(message))
        except BadMessage:
            needs = f"needs a role and a content that are strings, as in {_EXAMPLE}"
            raise LitModelError(f"Message {number} {needs}.") from None
    try:
        return _compile(template).render(variables, messages=checked, tools=None, documents=None)
    except LitModelError:
        raise
    except Exception as error:  # a template is a program, and can fail in any way
        raise LitModelError(f"The model's chat template failed: {type(error).__name__}: {error}") from error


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
