"""What ran, why, and for how long: in prefill, in decoding, and in a training step.

Everything runs once to warm up, which compiles and checks the kernels, and then again on a `Timeline`. A replayed step
runs no Python, and so calls no operation. The rows are therefore of eager steps, and the replay is timed as a whole.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.profiler import ProfilerActivity, record_function

from litmodel import lora, methods
from litmodel.devices import for_inference
from litmodel.engine.graphs import GraphRunner
from litmodel.engine.staleness import ChangeDetector
from litmodel.errors import LitModelError
from litmodel.files import writing
from litmodel.generate import Decoder, decode, generate
from litmodel.logprobs import cross_entropy, pack
from litmodel.model import GPT, KVCache, linear
from litmodel.ops.backends import choice_for, describe_error, uses
from litmodel.sampling import SamplingParams, to_numbers, with_seed
from litmodel.workbench.bench import Step, measure_ceilings
from litmodel.workbench.profile_report import Profile, Replay, Row
from litmodel.workbench.timeline import OUTSIDE, Clock, Entry, Timeline

SAMPLING_OPTIONS = "seed", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"  # those of the plain loop
_STEPS_UNTIL_REPLAYED = 3  # one to warm up, one to record, and one to check the recording
_ROUNDS = 5


def profile(
    model: GPT, prompt: list[int], params: SamplingParams, add_lora: Callable[[GPT], None] | None, trace: Path | None
) -> Profile:
    """With `add_lora` there is a training step too. It gives a new adapter to a model that has nothing to train."""
    if params.max_new_tokens < 2:
        raise LitModelError("A profile needs a decode step. Give max_new_tokens of 2 or more, and room for them.")
    if trace:
        check_can_write(trace)
    device, devices = model.device, {parameter.device for parameter in model.parameters()}
    clock, is_interpreted = Clock(devices), device.type == "cpu" and choice_for(model) == "triton"
    with torch.random.fork_rng([each for each in devices if each.type != "cpu"], device_type=_gpu_type(device)):
        params = with_seed(params)
        student, trained = _copy_to_train(model, add_lora) if add_lora else (None, "")
        run = partial(_run, model, prompt, params, student)
        ChangeDetector(model)  # whatever was kept about the model is brought up to date
        if is_interpreted:  # its times mean nothing, so it need not be warm
            replay = Replay("Triton runs in the interpreter")
        else:
            replay = _warm_up(model, prompt, params, student, clock)
        run(timeline := Timeline(clock))
        if trace:
            _write_trace(partial(run, None), device, trace)
        has_c = uses("native", choice_for(model), device)
        peaks = {} if is_interpreted else _peaks(device, model.dtype, has_c, torch.get_num_threads())

    n_steps, n_trained = params.max_new_tokens - 1, len(prompt) + params.max_new_tokens - 1
    about = {"prefill": _count(len(prompt), "token"), "decode": _count(n_steps, "step")}
    about |= dict.fromkeys(("forward", "backward"), f"training {trained} on {n_trained} tokens") if student else {}
    rows = [row for phase, entries in timeline.phases.items() for row in _rows(phase, entries, peaks, is_interpreted)]
    return Profile(rows, about, replay, str(device), peaks, is_interpreted)


def _run(model: GPT, prompt: list[int], params: SamplingParams, student: GPT | None, timeline: Timeline | None) -> None:
    """The plain loop to its last token, whatever it says, and then a training step on all that text."""
    cache = model.make_kv_cache(1, len(prompt) + params.max_new_tokens)
    with for_inference(model):
        loop = generate(model, prompt, params, cache=cache)
        with _phase("prefill", timeline):
            reply = [next(loop)]
        with _phase("decode", timeline):
            reply += loop
    if student:
        _training_step(student, prompt + [token for token, _ in reply], timeline)


def _phase(name: str, timeline: Timeline | None) -> AbstractContextManager:
    return timeline.phase(name) if timeline else record_function(name)


def _warm_up(model: GPT, prompt: list[int], params: SamplingParams, student: GPT | None, clock: Clock) -> Replay:
    """It decodes as `LLM.generate` does, and so finds out whether the step is replayed."""
    with for_inference(model), torch.inference_mode():
        cache = model.make_kv_cache(1, len(prompt) + params.max_new_tokens)
        decoder = _ReplayingDecoder(model, cache, params)
        reply = [token for token, _ in generate(model, prompt, params, cache=cache, make_decoder=lambda *_: decoder)]
        replay = decoder.time_last_step(clock)
    if student:
        _training_step(student, prompt + reply, None)
    return replay


class _ReplayingDecoder(Decoder):
    def __init__(self, model: GPT, cache: KVCache, params: SamplingParams) -> None:
        super().__init__(model, cache, params)
        self._token, self._input_pos = torch.zeros(2, 1, dtype=torch.long, device=model.device)
        self._eager = partial(decode, model, cache, self.settings, self.seen, self._token, self._input_pos)
        self._runner = GraphRunner(self._eager, model, cache)

    def step(self, tokens: list[int]) -> tuple[int, float]:
        self._token.fill_(tokens[-1])
        self._input_pos.fill_(len(tokens) - 1)
        return to_numbers(*self._runner()[:2])

    def time_last_step(self, clock: Clock) -> Replay:
        """By running it again and again. Nothing reads the cache afterwards."""
        for _ in range(_STEPS_UNTIL_REPLAYED if self._runner.replays else 0):
            self._runner()
        if reason := self._runner.why_eager():
            return Replay(reason)
        rounds = [(clock.seconds_of(self._runner), clock.seconds_of(self._eager)) for _ in range(_ROUNDS)]
        return Replay(None, *map(median, zip(*rounds, strict=True)))


@torch.inference_mode(False)
def _copy_to_train(model: GPT, add_lora: Callable[[GPT], None]) -> tuple[GPT, str]:
    """A model to train in place of the user's, and what it trains. It shares the weights' memory, but no gradient."""
    changed_by_a_pass = getattr(model, "fixed_names", ())  # as a buffer may be, so these are really copied
    shared: dict[int, Any] = {id(codes): codes for name, codes in model.named_buffers() if ".quantized." in name}
    for name, parameter in model.named_parameters():
        if name not in changed_by_a_pass:
            # Finetuning loads a weight in the activations' dtype, where generation may keep it as it is stored.
            is_narrow = parameter.is_floating_point() and parameter.itemsize < model.dtype.itemsize
            weight = parameter.detach().to(model.dtype) if is_narrow else parameter.detach()
            shared[id(parameter)] = nn.Parameter(weight, parameter.requires_grad)
    try:
        student = copy.deepcopy(model, shared).train()
    except (TypeError, RuntimeError) as error:
        cause = f"The training step runs on a copy of the model, which cannot be made ({describe_error(error)})"
        raise LitModelError(f"{cause}. Take that off the model, or leave out train.") from error
    if any(parameter.requires_grad for parameter in student.parameters()):
        return student, "what needs a gradient"

    has_adapter = any(isinstance(student, methods.module_of(each).GPT) for each in methods.SUMMARIES)
    if not has_adapter:
        for layer in student.modules():
            if isinstance(layer, lora.FrozenLinear):  # a new LoRA takes the place of one that was loaded to be run
                layer.lora_A = layer.lora_B = nn.ParameterDict()
                lora.remove_from(layer)
        add_lora(student)
    methods.train_only_the_adapter(student)
    return student, "the adapter" if has_adapter else "a new LoRA"


@torch.inference_mode(False)
@torch.enable_grad()
def _training_step(student: GPT, tokens: list[int], timeline: Timeline | None) -> None:
    """Finetuning's loss, with every token a target, and its gradient. No optimiser runs."""
    rows = pack([(np.array(tokens), np.ones(len(tokens), bool))], student.device)
    student.zero_grad()
    with _phase("forward", timeline):
        loss = cross_entropy(student, rows, "sum") / len(rows.targets)
    if not loss.requires_grad:
        raise LitModelError("The loss depends on nothing that is trained. Is the adapter merged, or switched off?")
    if timeline:
        timeline.watch_backward(loss)
    # For a GPU, autograd would use a thread of its own, which the timeline does not see.
    with torch.autograd.set_multithreading_enabled(False), _phase("backward", timeline):
        loss.backward()


def _rows(phase: str, entries: list[Entry], peaks: dict[str, float], is_interpreted: bool) -> list[Row]:
    """The slowest first, and last the time outside any operation."""
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.name, entry.backend, entry.kernel, entry.reason].append(entry)
    total, rows = sum(entry.seconds for entry in entries), []
    for key, group in groups.items():
        seconds, works = sum(entry.seconds for entry in group), [entry.work for entry in group if entry.work]
        n_bytes, flops = map(sum, zip(*works, strict=True)) if len(works) == len(group) else (None, None)
        share_of_peak, peak = None, None
        if peaks and (n_bytes or flops):
            # The roofline: the work takes at least as long as its bytes do, and at least as long as its arithmetic.
            least = {"bandwidth": (n_bytes or 0) / peaks["GB/s"] / 1e9}
            least["arithmetic"] = (flops or 0) / peaks["TFLOP/s"] / 1e12
            peak = max(least, key=least.__getitem__)
            share_of_peak = least[peak] / seconds
        calls, share = 0 if key[0] == OUTSIDE else len(group), None if is_interpreted else seconds / total
        rows.append(Row(phase, *key, calls, seconds, n_bytes, flops, share, share_of_peak, peak))
    return sorted(rows, key=lambda row: (row.name == OUTSIDE, 0 if is_interpreted else -row.seconds, row.name))


@dataclass
class _Stopwatch:
    """A timer for bench.py on any device. A peak takes milliseconds, so the host's part in it does not matter."""

    device: torch.device
    name: str
    backend: str
    dtype: torch.dtype

    def __call__(self, step: Step) -> float:
        return Clock([self.device]).seconds_of(step)


@cache
def _peaks(device: torch.device, dtype: torch.dtype, has_c: bool, n_threads: int) -> dict[str, float]:
    """A CPU's are those of fp32, which a matmul that rounds its input can pass.

    There are no peaks if the device has no room to measure.
    """
    backend = "triton" if device.type == "cuda" else "native"
    timer = _Stopwatch(device, str(device), backend, torch.float32 if device.type == "cpu" else dtype)
    try:
        peaks = measure_ceilings(timer, quick=True)
    except torch.OutOfMemoryError:
        return {}
    if has_c:  # on some processors PyTorch's matmul is far from the peak, and ours is nearer
        x, weight = torch.randn(256, 1024), torch.randn(1024, 1024)
        seconds = min(timer(partial(linear, x, weight)) for _ in range(_ROUNDS))
        peaks["TFLOP/s"] = max(peaks["TFLOP/s"], 2 * len(x) * weight.numel() / seconds / 1e12)
    return peaks


def check_can_write(trace: Path) -> None:
    """Before the wait, and not after it."""
    was_there = trace.exists()
    with writing(trace):
        trace.open("ab").close()
        if not was_there:
            trace.unlink()


def _write_trace(run: Callable[[], None], device: torch.device, file: Path) -> None:
    """From a run of its own, as `torch.profiler` slows the host, and the timeline's waits would leave a GPU idle."""
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.type == "cuda" else [])]
    with torch.profiler.profile(activities=activities) as profiler:
        run()
    with writing(file), TemporaryDirectory() as folder:  # PyTorch only logs a failure to write
        profiler.export_chrome_trace(str(written := Path(folder, file.name)))
        file.write_bytes(written.read_bytes())


def _gpu_type(device: torch.device) -> str:
    return "cuda" if device.type == "cpu" else device.type


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
