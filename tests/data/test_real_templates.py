"""Every chat template that ships with TRL: our examples against the ids and the assistant mask of `transformers`.

Each template gets a tokenizer of single bytes and of the markers that it writes.
"""

import re
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path

import pytest
import tokenizers
from tiny import edit_json, save_tokenizer
from transformers import AutoTokenizer

from litmodel import LitModelError
from litmodel.data.replies import ConversationEncoder
from litmodel.tokenizer import Tokenizer
from litmodel.tokenizer.conversation import REASONING_KEYS, Conversation

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
TEMPLATES = {file.stem: file.read_text() for file in sorted(FOLDER.glob("*.jinja"))}
MARKER = re.compile(r"<[|｜][\w▁/]+[|｜]?>|<\w+\|>|</?(?:think|tool_call|s|assistant)>|<\w+_of_\w+>|\[/?[A-Z_]{4,}]")
# What these families list in generation_config.json, besides the token that ends a plain reply.
STOPS = {
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|call|>"],
    "gemma4|diffusion_gemma": ["<|tool_response>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "olmo3": ["<|im_end|>"],
}


def say(role, content, thought=None, **more):
    return {"role": role, "content": content, **more} | (dict.fromkeys(REASONING_KEYS, thought) if thought else {})


SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Look it up.", "parameters": SCHEMA}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
ASKED = [say("user", "ASK one"), say("assistant", "SAY one."), say("user", "ASK two")]
CONVERSATIONS = {
    "plain": Conversation(ASKED[:2]),
    "turns": Conversation([*ASKED, say("assistant", "SAY two.")]),
    "reasoning": Conversation([ASKED[0], say("assistant", "SAY one.", "MUSE one")]),
    "inline reasoning": Conversation([ASKED[0], say("assistant", "<think>\nMUSE one\n</think>\n\nSAY one.")]),
    "reasoning in turns": Conversation(
        [ASKED[0], say("assistant", "SAY one.", "MUSE one"), ASKED[2], say("assistant", "SAY two.", "MUSE two")]
    ),
    "tools": Conversation(
        [
            ASKED[0],
            say("assistant", "", tool_calls=[CALL]),
            say("tool", "ASK result", tool_call_id="abcdefghi", name="weather"),
            say("assistant", "SAY one."),
        ],
        TOOLS,
    ),
}


def tokenizers_for(name, folder):
    save_tokenizer(folder, TEMPLATES[name])
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    markers = set(MARKER.findall(TEMPLATES[name])) | {"<bos>", "<eos>"}
    backend.add_tokens([marker for marker in sorted(markers) if re.fullmatch("</?(think|tool_call)>", marker)])
    backend.add_special_tokens([marker for marker in sorted(markers) if backend.token_to_id(marker) is None])
    backend.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", bos_token="<bos>", eos_token="<eos>")
    stops = [stop for family, stops in STOPS.items() if re.match(family, name) for stop in stops if stop in markers]
    ours = Tokenizer(folder, map(backend.token_to_id, stops))
    ours.now = datetime.now()
    return ours, AutoTokenizer.from_pretrained(folder)


def runs(tokenizer, ids, mask):
    """The stretches of learned text."""
    bits = "".join(str(int(bit)) for bit in mask)
    spans = [found.span() for found in re.finditer("1+", bits)]
    return [tokenizer.decode(ids[start:end], skip_special_tokens=False) for start, end in spans]


# The exceptions. Each pattern matches whole names.

# These take a message's content only as a list of parts, and belong to vision models.
NOT_FOR_TEXT = r"(idefics[23]|smolvlm|llava_next)(_training)?"
# Of a <think> block in the content, these leave no trace, or they put a block of their own before it.
MISHANDLES_INLINE_REASONING = (
    r"deepseek_r1_distill(_v2)?|deepseekv3(_v2)?|(deepseekv3_v[56]|deepseekv4\w*?|laguna_v[34]|qwen3_8\w*?)(_training)?"
)
# These show the latest reply's reasoning, so a prompt has that of the reply before, and the whole rendering does not.
PROMPT_KEEPS_REASONING = r"lfm2_2_5_(v4|vl_v2)(_training)?"
# What we learn and the mask does not mark. The model has to write it all the same, as its generation prompt does not.
UNMARKED = {
    "mistral_v2": " ",
    "qwen3_(5_think|6|8|thinking_2507)_training": "\n",
    "(laguna(_v2)?|qwen3_5_nothink)_training": r"(<think>\n)?MUSE \w+\n</think>\n*",
    r"deepseekv4\w+_training": "</think>",
    "diffusion_gemma_training": r"<\|turn>model\n",
}


def render_with_transformers(tokenizer, name, conversation):
    """Its ids and, if the template marks one, its mask. None if it fails or leaves out the tool use."""
    options = {"tools": conversation.tools, "return_assistant_tokens_mask": "endgeneration" in TEMPLATES[name]}
    try:
        result = tokenizer.apply_chat_template(conversation.messages, return_dict=True, **options)
    except Exception:
        return None
    text = tokenizer.decode(result["input_ids"])
    return None if conversation.tools and not ("Look it up." in text and "Oslo" in text) else result


def check_mask(name, ours, examples, ids, marked, generation_prompt):
    learned = [*examples[-1][1], *[0] * len(ids)][: len(ids)]
    allowed = next((text for names, text in UNMARKED.items() if re.fullmatch(names, name)), "(?!)")
    for text in runs(ours, ids, [a and not b for a, b in zip(learned, marked, strict=True)]):
        assert re.fullmatch(allowed, text)

    # What it marks and we do not learn is never the model's to write, or else has an example of its own.
    for text in runs(ours, ids, [b and not a for a, b in zip(learned, marked, strict=True)]):
        is_after_the_stop = text.strip() in ("", "<eos>")
        assert is_after_the_stop or text in generation_prompt or ("SAY one." in text and len(examples) == 2)


@pytest.mark.parametrize("name", [name for name in TEMPLATES if not re.fullmatch(NOT_FOR_TEXT, name)])
def test_ids_and_learned_tokens(name, tmp_path):
    ours, theirs = tokenizers_for(name, tmp_path)
    generation_prompt = ours.render_chat(ASKED[:1])
    assert ours.encode_chat(ASKED) == theirs.apply_chat_template(ASKED, add_generation_prompt=True)["input_ids"]

    for kind, conversation in CONVERSATIONS.items():
        encoder = ConversationEncoder(ours.chat_format, ours.eos_id, max_length=10**6)
        if (expected := render_with_transformers(theirs, name, conversation)) is None:
            assert kind == "tools"
            with pytest.raises(LitModelError, match="chat template"):
                encoder.encode(conversation)
            continue
        examples = encoder.encode(conversation)

        # The last reply follows generation's prompt, as far as it fits that. Some prompts open or close a thought.
        ids, is_target = examples[-1]
        before = ours.decode(ids[: is_target.rindex(b"\0\1") + 1], skip_special_tokens=False)
        assert ours.render_chat(conversation.messages[:-1], tools=conversation.tools).startswith(before)

        # Every reply is learned once, up to a stop token, and nothing else that was said is.
        replies = [text for example in examples for text in runs(ours, *example)]
        assert len(replies) == sum(message["role"] == "assistant" for message in conversation.messages)
        assert all(ours.encode(text)[-1] in ours.chat_format.stop_ids for text in replies)
        assert all(text.count("<think>") <= 1 and text.count("</think>") <= 1 for text in replies)
        wanted = set(re.findall(r"(?:SAY|MUSE) \w+|Oslo", str(conversation.messages)))
        is_exception = kind == "inline reasoning" and re.fullmatch(MISHANDLES_INLINE_REASONING, name)
        if encoder.left_out:  # only what the template never shows, or shows after closing an empty block
            assert encoder.left_out.keys() == {"the reasoning"}
            assert is_exception or "MUSE" not in theirs.decode(expected["input_ids"])
            wanted = {text for text in wanted if "MUSE" not in text}
        assert sorted(re.findall(r"(?:ASK|SAY|MUSE) \w+|Oslo", "".join(replies))) == sorted(wanted)

        if is_exception or (kind == "reasoning in turns" and re.fullmatch(PROMPT_KEEPS_REASONING, name)):
            continue
        # Ours ends on the last stop token. Where the template writes none, as GLM's do not, we add it.
        ids, their_ids = examples[-1][0], expected["input_ids"]
        assert ids == their_ids[: len(ids)] or (name.startswith("glm") and ids[:-1] == their_ids)
        rest = theirs.decode(their_ids[len(ids) :])
        assert rest.strip() in ("", "<eos>") or generation_prompt.endswith(rest)  # some always open another reply
        if "assistant_masks" in expected:
            check_mask(name, ours, examples, their_ids, expected["assistant_masks"], generation_prompt)


@pytest.mark.parametrize("name", [name for name in TEMPLATES if re.fullmatch(NOT_FOR_TEXT, name)])
def test_a_template_that_takes_no_text_is_refused(name, tmp_path):
    ours, _ = tokenizers_for(name, tmp_path)
    with pytest.raises(LitModelError, match="chat template"):
        ConversationEncoder(ours.chat_format, ours.eos_id, 10**6).encode(CONVERSATIONS["plain"])
