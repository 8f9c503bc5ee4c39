"""What is public (see tutorials/development.md), described as JSON, and the ways in which a change can break it."""

import dataclasses
import inspect
import io
import os
import re
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import cache
from importlib import import_module
from inspect import Parameter
from tempfile import TemporaryDirectory

import httpx
import numpy as np
import torch
import yaml
from lm_eval.api.model import TemplateLM

import litmodel
from litmodel import LLM, LitModelError, ModelServer, SamplingParams
from litmodel.cli import main
from litmodel.evaluate import EngineLM
from litmodel.logprobs import pack
from litmodel.model import Attention, Batch, Linear, Norm, attention

_PROTOCOLS = ("__enter__", "__exit__", "__iter__")
_LEFT_OUT = {  # a program is handed these, and never calls their constructors
    "litmodel.model.Batch": ("__init__", "spans"),
    "litmodel.MicroBatch": ("__init__",),
    "litmodel.Trace": ("__init__",),
}


def classes(base):
    """Each public class, described from a real instance, and each public function. `base` is the folder of a model."""
    llm = LLM.load(base, device="cpu")
    with ModelServer(llm) as server:
        request = server.submit([1, 2], max_new_tokens=1)
    instances = {
        "litmodel.GPT": llm.model,
        "litmodel.LLM": llm,
        "litmodel.Completion": request.result(),
        "litmodel.Config": llm.model.config,
        "litmodel.KVCache": llm.model.make_kv_cache(1, 4),
        "litmodel.LitModelError": LitModelError("a mistake"),
        "litmodel.MicroBatch": pack([(np.array([1, 2]), np.array([False, True]))], "cpu"),
        "litmodel.ModelServer": server,
        "litmodel.Request": request,
        "litmodel.SamplingParams": SamplingParams(),
        "litmodel.Trace": llm.trace([1, 2]),
        "litmodel.evaluate.EngineLM": EngineLM(llm),
    }
    if "op" in litmodel.__all__:
        instances["litmodel.op"] = attention
    for name in ("model", "lora", "adapter", "adapter_v2"):
        module = import_module(f"litmodel.{name}")
        config = module.Config(vocab_size=8, n_layer=1, n_embd=8, n_head=2, qk_norm="head")
        instances |= {f"litmodel.{name}.Config": config, f"litmodel.{name}.GPT": module.GPT(config)}
    gpt = instances["litmodel.model.GPT"]
    instances |= {
        "litmodel.model.Linear": Linear(8, {"head": 8}, True),
        "litmodel.model.Attention": Attention(gpt, 0),
        "litmodel.model.Norm": Norm(gpt.config, 8),
        "litmodel.model.Batch": Batch.gather(gpt, torch.tensor([[1, 2]])),
    }
    described = {}
    for name, instance in instances.items():
        module, _, last = name.rpartition(".")
        assert isinstance(instance, cls := getattr(import_module(module), last)), name
        described[name] = describe(cls, instance, _LEFT_OUT.get(name, ()))
    for name in litmodel.__all__:
        if inspect.isfunction(function := getattr(litmodel, name)):
            described[f"litmodel.{name}"] = {"methods": {"__call__": arguments(function)}, "attributes": []}
    return described


def describe(cls, instance, left_out=()):
    """The methods with their arguments, and all else that can be read, be it a field, a property or a submodule."""
    ours = {name for each in cls.__mro__ if each.__module__.split(".")[0] == "litmodel" for name in vars(each)}
    names = set(dir(instance)) - (_inherited(cls) - ours) - set(left_out)
    methods, attributes = {}, []
    for name in sorted(names):
        if name in _PROTOCOLS:  # Python passes their arguments, so only their presence counts
            attributes.append(name)
        elif name == "__init__" or not name.startswith("_"):
            if callable(member := getattr(cls, name, None)) and inspect.isroutine(member):  # not a cached property
                methods[name] = arguments(member, cls if name == "__init__" else None)
            elif hasattr(instance, name):
                attributes.append(name)
    return {"methods": methods, "attributes": attributes}


def _inherited(cls):
    """The names that come from another library."""
    if issubclass(cls, TemplateLM):
        bare = type("Bare", (TemplateLM,), dict.fromkeys(TemplateLM.__abstractmethods__))
        return set(dir(bare()))
    return next(set(dir(base())) for base in (torch.nn.Module, Exception, object) if issubclass(cls, base))


def arguments(function, owner=None):
    """As Python spells them, less the annotations: ["self", "idx", "input_pos=None", "*", "kv_cache=None"]."""
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    made = {each.name: each.default_factory() for each in fields if each.default_factory is not dataclasses.MISSING}
    spelled = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is Parameter.KEYWORD_ONLY and not any(text.startswith("*") for text in spelled):
            spelled.append("*")
        spelled.append(str(each.replace(annotation=each.empty, default=made.get(each.name, each.default))))
        if each.kind is Parameter.POSITIONAL_ONLY:
            spelled = [*(text for text in spelled if text != "/"), "/"]
    return spelled


def argument_breaks(old, new):
    """Why a call that fitted the `old` arguments might not fit the `new`, or might mean something else."""
    before, after = _parse(old), _parse(new)
    for name, (position, by_keyword, default) in before.items():
        if name not in after:
            yield f"{name} is gone"
            continue
        new_position, new_by_keyword, new_default = after[name]
        if position is not None and new_position != position:
            yield f"{name} is no longer at position {position}"
        if by_keyword and not new_by_keyword:
            yield f"{name} can no longer be given by keyword"
        if default is not None and new_default != default:
            yield f"the default of {name} was {default}, and is {new_default or 'gone'}"
    for name, (_, _, default) in after.items():
        if name not in before and default is None and not name.startswith("*"):
            yield f"{name} is new and required"


def _parse(spelled):
    """name -> (position or None, whether it may be given by keyword, default or None)"""
    parsed, positional = {}, True
    for index, text in enumerate(spelled):
        name, _, default = text.partition("=")
        if text.startswith("**"):
            parsed["**kwargs"] = (None, False, None)
        elif text.startswith("*"):
            parsed |= {} if text == "*" else {"*args": (len(parsed), False, None)}
            positional = False
        elif text != "/":
            parsed[name] = (len(parsed) if positional else None, "/" not in spelled[index:], default or None)
    return parsed


def class_breaks(old, new):
    yield from (f"{name} cannot be read" for name in old["attributes"] if name not in new["attributes"])
    for name, spelled in old["methods"].items():
        if name in new["methods"]:
            yield from (f"{name}: {why}" for why in argument_breaks(spelled, new["methods"][name]))
        else:
            yield f"{name} is no longer a method"


def run(*words):
    """Run a command in this process, and return its exit status, stdout and stderr."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
    return status, out.getvalue(), err.getvalue()


def succeed(*words):
    status, out, err = run(*words)
    assert status == 0, err
    return out


def command_names():
    return re.findall(r"^  (\w+) ", succeed("--help"), re.MULTILINE)


@cache
def command(name):
    """From its --help, its --print_config, and what it says when it is given as little as can be."""
    text = re.sub(r"\x1b\[[\d;]*m", "", succeed(name, "--help"))
    lines = [line.split("  ")[0] for line in re.findall(r"^  (-.*)", text, re.MULTILINE)]  # without the help
    flags = [flag for line in lines for flag in re.findall(r"(?:^|, )(--?[\w.+]+)", line)]
    listed = text.partition("positional arguments:\n")[2].partition("\n\n")[0]
    positionals = re.findall(r"^  (\w+)", listed, re.MULTILINE)
    choices = [
        f"{line.split()[0]} {choice}"
        for line in (text.partition("\n")[0], *lines)
        for found in re.findall(r"\{([\w,]+)\}", line)[:1]
        for choice in found.split(",")
        if choice not in ("true", "false")
    ]
    defaults = dict(_flatten(yaml.safe_load(succeed(name, "--print_config"))))

    # An empty folder stops every command just after its flags are parsed. The extras keep it off stdin and port 8000.
    extras = [f"{flag}=0" for flag in ("--prompt", "--port") if flag in flags]
    with TemporaryDirectory() as empty, chdir(empty):
        error = run(name, empty, *extras)[2]
    required = [each for found in re.findall(r"are required: (.*?)\. See", error) for each in found.split(", ")]
    keyless = [flag for flag in flags if flag[2:] not in defaults]
    return {
        "positionals": positionals,
        "required": required,
        "flags": {flag: defaults[flag[2:]] for flag in flags if flag not in keyless}
        | {each: defaults[each] for each in positionals},
        "other_flags": keyless,
        "choices": choices,
    }


def _flatten(options, prefix=""):
    for key, value in options.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def command_breaks(old, new):
    if new["positionals"][: len(old["positionals"])] != old["positionals"]:
        yield f"the positional arguments were {old['positionals']}, and are {new['positionals']}"
    yield from (f"{name} is now required" for name in new["required"] if name not in old["required"])
    for flag in (*old["flags"], *old["other_flags"]):
        if flag not in (*new["flags"], *new["other_flags"]):
            yield f"{flag} is gone"
        elif flag in old["flags"] and (now := new["flags"].get(flag)) != old["flags"][flag]:
            yield f"the default of {flag} was {old['flags'][flag]}, and is {now}"
    yield from (f"{choice} is no longer a choice" for choice in old["choices"] if choice not in new["choices"])


def statuses(routes, base, lora):
    """Start `litmodel serve` on loopback, send a sound request to each "METHOD /path" in turn, and note the status."""
    bodies = {
        "POST /v1/chat/completions": {"model": "m", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1},
        "POST /v1/completions": {"model": "m", "prompt": "a", "max_tokens": 1},
        "POST /v1/adapters": {"name": "owner/tuned", "source": str(lora)},
    }
    flags = ["--host=127.0.0.1", "--port=0", "--device=cpu", "--model_name=m", "--allow_adapter_loading=true"]
    env = {key: value for key, value in os.environ.items() if key != "LITMODEL_API_KEY"}
    words = [sys.executable, "-m", "litmodel", "serve", base, *flags]
    with subprocess.Popen(words, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while not (url := re.search(r"http://127\.0\.0\.1:\d+", said)):
                assert (line := process.stderr.readline()), f"The server did not start: {said}"
                said += line
            with httpx.Client(base_url=url[0], timeout=60, trust_env=False) as http:
                return {
                    route: http.request(*route.format(name="owner/tuned").split(), json=bodies.get(route)).status_code
                    for route in routes
                }
        finally:
            process.kill()
