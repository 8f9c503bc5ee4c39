"""The options that several commands share: loading a model, its chat template, and sampling."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from litmodel.api import LLM
from litmodel.cli.parser import Parser, Repeatable, arguments_for
from litmodel.engine.request import Completion
from litmodel.errors import LitModelError
from litmodel.files import read_json, read_text
from litmodel.sampling import SamplingParams
from litmodel.tokenizer.conversation import read_tools, read_variables


def add_loading(parser: Parser, *, many_adapters: bool = True, one_cache: bool = True) -> None:
    """A command that tries many caches has cache flags of its own, and no use for a draft."""
    parser.add_model("A folder or a Hub id: a model, or an adapter, which names its base.")
    by_hand = {"source", "adapter", "adapters", "device", "devices", "draft", "model_class", "model_config"}
    by_hand |= set() if one_cache else {"cache_budget", "kv_dtype"}
    parser.add_function_arguments(LLM.load, skip={*by_hand, "cache", "trainable"})
    parser.add_model_class()
    # Unlike `LLM.load`, whose caller may read and write the weights, a command defaults to what saves memory.
    parser.set_defaults(weight_dtype="auto", quantize_head=True)
    parser.add_argument("--adapter", type=str, help="A folder or a Hub id: an adapter to put on MODEL.")
    if one_cache:
        about = "Faster, with the same text: ngram, or a smaller model, guesses ahead."
        parser.add_argument("--draft", type=str, help=about)
        about = "A policy that keeps --cache_budget tokens a head: sinks, h2o, snapkv, or FILE.py:NAME for your own."
        parser.add_argument("--cache", type=str, help=about)
    if many_adapters:
        about = """LoRA adapters for requests to choose from, such as '{"sql": "owner/sql", "mine": "out/final"}'."""
        parser.add_argument("--adapters", type=dict[str, str], help=about)
    parser.add_argument("--device", type=str, help="cpu, cuda, cuda:N or mps. By default, a GPU if there is one.")
    about = "Spread the blocks over this many GPUs, or over a list such as [0,2]."
    parser.add_argument("--devices", type=int | list[int | str], help=about)


def load(args: Namespace) -> LLM:
    return LLM.load(args.model, **arguments_for(LLM.load, args))


def add_sampling(parser: Parser, *, beams: bool = True) -> None:
    by_hand = {"stop", "logit_bias", "json_schema", "logits_processor"}
    names = parser.add_class_arguments(
        SamplingParams, skip=by_hand | (set() if beams else {"num_beams", "length_penalty"})
    )
    parser.set_defaults({name: None for name in names if name != "ignore_eos"})  # None: as the model asks
    parser.add_argument("--stop", action=Repeatable, help="Text that ends the output. Repeat the flag for several.")
    about = """Numbers to add to the logits of token ids, such as '{"13": -100}'."""
    parser.add_argument("--logit_bias", type=dict[str, float], help=about)
    parser.add_argument("--json_schema", type=dict[str, Any] | str, help="A schema, or its file: the output fits it.")
    parser.epilog = "Sampling options left unset come from the model's generation_config.json."


def sampling(args: Namespace) -> dict[str, Any]:
    """The sampling options that were given, checked now so that a slip does not wait for the model to load."""
    options = {name: value for name, value in arguments_for(SamplingParams, args).items() if value is not None}
    if isinstance(schema := options.get("json_schema"), str) and not schema.lstrip().startswith("{"):
        options["json_schema"] = read_json(Path(schema).expanduser())
    SamplingParams(**options)
    return options


def add_chat(parser: Parser) -> None:
    parser.add_argument("--tools", type=str, help="A JSON file with a list of the functions that the model may call.")
    parser.add_argument("--tool_choice", type=str, help="auto, none, required, or the name of the function to call.")
    about = """Variables for the chat template, such as '{"enable_thinking": false}'."""
    parser.add_argument("--chat_template_kwargs", type=dict[str, Any], help=about)


def chat(args: Namespace) -> dict[str, Any]:
    """The options for the chat template that were given, checked now."""
    try:
        tools = None if args.tools is None else json.loads(read_text(Path(args.tools).expanduser()))
    except (ValueError, RecursionError) as error:
        raise LitModelError(f"{args.tools} is not valid JSON: {error}.") from error
    variables = read_variables(args.chat_template_kwargs)
    given = {"tools": read_tools(tools), "tool_choice": args.tool_choice, "chat_template_kwargs": variables}
    return {name: value for name, value in given.items() if value}


def as_json(completion: Completion) -> dict[str, Any]:
    """With `message` too, if the text is more than its content: it has reasoning, tool calls or a header."""
    has_parts = completion.content != completion.text
    return asdict(completion) | ({"message": completion.message} if has_parts else {})


def framed(prompt: Any, sys_prompt: str | None, reply_start: str | None) -> Any:
    """A prompt with a system message before it and the start of the reply after it, each if there is one."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    before = [] if sys_prompt is None else [{"role": "system", "content": sys_prompt}]
    after = [] if reply_start is None else [{"role": "assistant", "content": reply_start}]
    return [*before, *messages, *after] if (before or after) and isinstance(messages, list) else prompt
