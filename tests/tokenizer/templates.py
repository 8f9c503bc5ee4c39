"""Real chat templates, each with a tokenizer of single bytes and of its markers, and a way to play the model's part."""

import re
from importlib.util import find_spec
from pathlib import Path

import tokenizers
from tiny import TEMPLATE, edit_json, save_tokenizer

from litmodel.checkpoint.hf_config import GenerationDefaults
from litmodel.engine.inputs import InputProcessor
from litmodel.tokenizer import Tokenizer, open_chat_template

TRL = Path(find_spec("trl").origin).with_name("chat_templates")
WITH_TOOLS = "{% if tools %}{{ tools | tojson }} Write <tool_call>{% endif %}" + TEMPLATE
CALLS_AS_A_LIST = (
    "[TOOL_CALLS] ' ~ m.tool_calls | map(attribute='function') | list | tojson if m.tool_calls else m.content"
)
TEMPLATES = {
    name: (TRL / f"{name}.jinja").read_text()
    for name in ("qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think", "llama3_1", "llama3_2", "mistral_medium_3_5")
    + ("gptoss", "gemma4_v2", "gemma4_v5", "glm4moe", "glm4_7", "nemotron_3_nano")
}
TEMPLATES["chatml"] = open_chat_template("chatml")
TEMPLATES["calls only in the content, as SmolLM3's"] = WITH_TOOLS
TEMPLATES["a list, as Mistral 7B's"] = WITH_TOOLS.replace("m.content", f"'{CALLS_AS_A_LIST}")
EACH_FORMAT = ["qwen3", "qwen3_coder", "glm4moe", "gemma4_v5", "gptoss", "llama3_1", "mistral_medium_3_5"]
EACH_FORMAT += ["a list, as Mistral 7B's"]
MARKERS = r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}]|</?(?:think|tool_call|tool_response|arg_key|arg_value)>'
# The stop tokens in the settings of gpt-oss, Gemma 4 and GLM, less those that we must find ourselves. EOS comes first.
STOPS = ["<|return|>"], ["<turn|>"], ["<|user|>", "<|observation|>"]
QUESTION = [{"role": "user", "content": "Hi"}]


def add_markers(template, folder):
    """Make them tokens of the folder's tokenizer. Returns the ids of the stop tokens."""
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    markers = sorted(set(re.findall(MARKERS, template)) | ({"<|constrain|>"} if "<|call|>" in template else set()))
    backend.add_tokens([marker for marker in markers if re.fullmatch(r"</?\w+>", marker)])
    backend.add_special_tokens([marker for marker in markers if not re.fullmatch(r"</?\w+>", marker)])
    backend.save(str(folder / "tokenizer.json"))
    stops = next((stops for stops in STOPS if stops[-1] in markers), ["<|end|>"])
    edit_json(folder / "tokenizer_config.json", eos_token=stops[0])
    return [backend.token_to_id(stop) for stop in stops]


class Script:
    """Gives a request the tokens that a model might have chosen. With no model to run, a reply takes milliseconds."""

    def __init__(self, template, folder, *, with_markers=True):
        save_tokenizer(folder, template)
        self.tokenizer = tokenizer = Tokenizer(folder, add_markers(template, folder) if with_markers else ())
        self._inputs = InputProcessor(tokenizer, GenerationDefaults({}), tokenizer.vocab_size)

    def request(self, **options):
        return self._inputs.make_requests(QUESTION, {"max_new_tokens": 10**6} | options, False, 10**7, 1)[0]

    def rendering(self, message, tools):
        """The tokens that the template has for the assistant's message, up to the one that it stops on."""
        prompt = self.tokenizer.encode_chat(QUESTION, tools=tools)
        if self.tokenizer.decode(prompt).rstrip().endswith("<think>"):
            message = {"reasoning_content": "Hm."} | message
        whole = self.tokenizer.encode_chat([*QUESTION, message], tools=tools, add_generation_prompt=False)
        assert whole[: len(prompt)] == prompt
        reply, stops = whole[len(prompt) :], self.tokenizer.chat_format.stop_ids
        return reply[: next((index for index, token in enumerate(reply) if token in stops), None)]

    def write(self, reply, **options):
        """The request, once a model has written this text or these tokens and then stopped."""
        request = self.request(**options)
        tokens = self.tokenizer.encode(reply) if isinstance(reply, str) else reply
        for token in [*tokens, self.tokenizer.eos_id]:
            if not request.done:
                if request.grammar and not request.grammar(list(request.completion.tokens))[token]:
                    raise Barred(f"the token {token} after {request.completion.text!r}")
                request.add(token, 0.0)
        return request


class Barred(AssertionError):
    """The grammar does not allow a token."""
