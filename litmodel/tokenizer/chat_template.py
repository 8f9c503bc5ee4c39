"""Chat templates: the Jinja programs that turn a conversation into the text that a model was trained on."""

import json
from datetime import datetime
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from litmodel.errors import LitModelError
from litmodel.files import read_json, read_text
from litmodel.tokenizer import chatglm

if TYPE_CHECKING:
    from jinja2 import Environment, Template

_CHATML = Path(__file__).with_name("chatml.jinja")


def read_chat_template(folder: Path) -> str | None:
    """A folder's chat template. An adapter's may have one and no tokenizer.

    chat_template.json belongs to the processor of a multimodal model, which prefers it to the other files. Beside any
    other model, it is the last choice.
    """
    if (path := folder / "chat_template.jinja").exists():
        template: Any = read_text(path)
    else:
        template = _template_in(read_json(folder / "tokenizer_config.json", optional=True))
    path = folder / "chat_template.json"
    if path.exists() and (not template or "text_config" in read_json(folder / "config.json", optional=True)):
        template = read_json(path).get("chat_template")
        if not isinstance(template, str):
            raise LitModelError(f"{path} has no text under chat_template. Mend it or download it again.")
    return chatglm.prompt_format(folder, template) if chatglm.is_in(folder) else template


def open_chat_template(name: str | Path) -> str:
    """What `--chat_template` names: a Jinja file, a tokenizer_config.json, or our own "chatml"."""
    path = _CHATML if name == "chatml" else Path(name).expanduser()
    template = _template_in(read_json(path)) if path.suffix == ".json" else read_text(path)
    try:
        if not isinstance(template, str) or "messages" not in variables_of(template):
            raise LitModelError("It has no Jinja template that uses `messages`.")
    except LitModelError as error:
        raise LitModelError(f"{path} is not a chat template. {error}") from error
    return template


def _template_in(settings: dict[str, Any]) -> str | None:
    """Some models have a list of named templates, with a second one for conversations that have tools."""
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    if not isinstance(template, dict):
        return template
    if not {"default", "tool_use"} <= template.keys():
        return template.get("default")
    with_tools, without = (template[name].removesuffix("\n") for name in ("tool_use", "default"))  # as Jinja would
    return "{% if tools %}\n" + with_tools + "{% else %}\n" + without + "{% endif %}"


def render(template: str, variables: dict[str, Any], now: datetime | None) -> str:
    """`now` is for a template that prints the date."""
    try:
        return _compile(template).render(variables, strftime_now=(now or datetime.now()).strftime)
    except LitModelError:
        raise
    except Exception as error:  # a template is a program, and can fail in any way
        raise _failure(error) from error


@lru_cache(maxsize=8)
def variables_of(template: str) -> set[str]:
    """The names that a template reads."""
    from jinja2 import TemplateError, nodes

    try:
        return {name.name for name in _sandbox().parse(template).find_all(nodes.Name)}
    except TemplateError as error:
        raise _failure(error) from error


def _failure(error: Exception) -> LitModelError:
    return LitModelError(f"The model's chat template failed: {type(error).__name__}: {error}")


@lru_cache(maxsize=8)
def _compile(template: str) -> "Template":
    return _sandbox().from_string(template)


@cache
def _sandbox() -> "Environment":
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
    sandbox.globals.update(raise_exception=raise_exception)
    return sandbox
