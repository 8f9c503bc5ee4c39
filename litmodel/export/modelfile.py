"""A Modelfile, from which `ollama create` makes a model of the GGUF file.

Ollama's templates are written in Go's language, and it cannot run one in Jinja. So we render small conversations with
ours, and write a template that puts the same text around each message. Tools are left out.
"""

import json
import re
from typing import Any

from litmodel.errors import LitModelError
from litmodel.export.vocabulary import Vocabulary
from litmodel.sampling import SamplingParams
from litmodel.tokenizer import Tokenizer
from litmodel.tokenizer.chat_format import MARK

# Each name in capitals stands for a text of the model's own template.
_TEMPLATE = (
    "{{ if .System }}BEFORE_SYSTEM{{ .System }}AFTER_SYSTEM{{ else }}BEFORE_QUESTION{{ end }}"
    '{{ range $i, $message := .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
    "{{ if eq (len (slice $.Messages $i)) 1 }}AFTER_LAST_QUESTION{{ else }}AFTER_QUESTION{{ end }}"
    '{{ else if eq .Role "assistant" }}{{ .Content }}'
    "{{ if gt (len (slice $.Messages $i)) 1 }}AFTER_REPLY{{ end }}{{ end }}{{ end }}"
)


def modelfile(file_name: str, tokenizer: Tokenizer, vocabulary: Vocabulary, params: SamplingParams) -> str:
    """Sampling is as `litmodel generate` has it. Ollama's own defaults would add a penalty and two filters."""
    template = _template(tokenizer, vocabulary.adds_bos) if tokenizer.chat_template else "{{ .Prompt }}"
    lines = [f'FROM "./{file_name}"', f'TEMPLATE """{template}"""']
    stops = [tokenizer.decode([id_], skip_special_tokens=False) for id_ in vocabulary.stop_ids]
    lines += [f'PARAMETER stop """{stop}"""' for stop in (*stops, *(params.stop or ())) if stop]
    return "\n".join([*lines, *(f"PARAMETER {name} {value}" for name, value in sampling(params).items())]) + "\n"


def sampling(params: SamplingParams) -> dict[str, Any]:
    """By the names that Ollama and llama.cpp have for them, with the values that turn one off there."""
    filters = {"top_k": params.top_k or 0, "top_p": params.top_p or 1.0, "min_p": params.min_p or 0.0}
    return {"temperature": params.temperature, **filters, "repeat_penalty": params.repetition_penalty}


def _template(tokenizer: Tokenizer, adds_bos: bool) -> str:
    def around(*roles: str) -> list[str]:
        """What the template writes before, between and after the contents of such messages."""
        text = tokenizer.render_chat([{"role": role, "content": MARK} for role in roles])
        if adds_bos:  # Ollama adds it too
            text = text.removeprefix(tokenizer.decode([tokenizer.bos_id or 0], skip_special_tokens=False))
        if len(parts := text.split(MARK)) != len(roles) + 1:
            raise LitModelError("This model cannot be exported: its chat template does not show each message once.")
        return parts

    before_question, after_last_question = around("user")
    before_system, after_system, _ = around("system", "user")
    _, after_question, after_reply, _ = around("user", "assistant", "user")
    texts = {
        "BEFORE_SYSTEM": before_system,
        "AFTER_SYSTEM": after_system,
        "BEFORE_QUESTION": before_question,
        "AFTER_QUESTION": after_question,
        "AFTER_LAST_QUESTION": after_last_question,
        "AFTER_REPLY": after_reply,
    }
    return re.sub(r"[A-Z]+_[A-Z_]+", lambda name: _literal(texts[name[0]]), _TEMPLATE)


def _literal(text: str) -> str:
    """A brace could start an action, and quotes could end the Modelfile's string. So each is written as a Go string."""
    return re.sub(r'[{"\r]', lambda found: f"{{{{ {json.dumps(found[0])} }}}}", text)
