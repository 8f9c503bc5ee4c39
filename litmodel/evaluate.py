"""lm-eval on our engine. Texts are split, cut and stopped as in lm-eval's `hf` back end, so that scores compare."""

import warnings
from collections.abc import Sequence
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from litmodel.api import LLM
from litmodel.engine.frontend import frontend_of
from litmodel.engine.request import RequestState, TokenLogprobs
from litmodel.errors import LitModelError
from litmodel.sampling import SamplingParams

try:
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.tasks import TaskManager
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ImportError as error:
    raise LitModelError(f'Evaluation needs lm-eval ({error}). Run: pip install "litmodel[evaluate]"') from error

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_SEARCH = ("repetition_penalty", "num_beams", "length_penalty")


class Tasks(TaskManager):
    """Tasks whose data is read at once, so that a mistake does not wait for a model to load."""

    def __init__(self, patterns: Sequence[str], include_path: Path | None = None) -> None:
        if include_path is not None and not include_path.is_dir():
            raise LitModelError(f"include_path must be a folder of task files, and {include_path} is not a folder.")
        super().__init__(include_path=include_path)
        self.names = list(dict.fromkeys(name for pattern in patterns for name in self._match(pattern)))
        try:
            self.loaded = super().load(self.names)
        except Exception as error:  # a task is a program that fetches data, and can fail in any way
            raise LitModelError(
                f"Could not load {', '.join(patterns)}: {type(error).__name__}: {error}\n"
                "Check the task's file, and that its data set is on disk or can be reached."
            ) from error

    def load(self, task_list: Any) -> Any:
        """`simple_evaluate` asks for the tasks again, which would read all their data twice."""
        return self.loaded if task_list == self.names else super().load(task_list)

    def _match(self, pattern: str) -> list[str]:
        if names := self.match_tasks([pattern]):
            return names
        guesses = get_close_matches(pattern, self.all_tasks)
        hint = f" Did you mean {' or '.join(guesses)}?" if guesses else ""
        raise LitModelError(
            f"There is no task named {pattern!r}.{hint} `lm-eval ls tasks` lists them; --include_path adds your own."
        )


class EngineLM(TemplateLM):
    """An `LLM` as a model for `lm_eval.simple_evaluate`."""

    def __init__(self, llm: LLM, *, batch_size: int = 16, adapter_name: str | None = None) -> None:
        super().__init__()
        self._frontend, self._batch_size, self._adapter_name = frontend_of(llm), batch_size, adapter_name
        self._processor = self._frontend.processor(adapter_name)
        self._tokenizer = self._processor.require_tokenizer()
        self.max_length = llm.max_seq_length

    @property
    def eot_token_id(self) -> int:
        if self._tokenizer.eos_id is None:
            raise LitModelError("lm-eval needs an EOS token. Name one as eos_token in tokenizer_config.json.")
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        """What a text with no context is conditioned on."""
        return self.eot_token_id if self._tokenizer.bos_id is None else self._tokenizer.bos_id

    @property
    def tokenizer_name(self) -> str:
        return "litmodel"  # only lm-eval's cache of requests uses it

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:  # a chat template may have written the BOS already
            add_special_tokens = not string.startswith(self._spell(self.prefix_token_id))
        return self._tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._tokenizer.chat_template if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        chat, others = self._tokenizer.chat_format, [turn for turn in chat_history if turn["role"] != "system"]
        if others != chat_history and chat.template_with_system != chat.template:  # as lm-eval does, so scores compare
            warnings.warn("The chat template refuses system messages, so the task's is left out.", stacklevel=1)
            return self._render(others, add_generation_prompt)
        return self._render(chat_history, add_generation_prompt)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """If the answer merges into the question's last token, lm-eval leaves it none. That token is then scored."""
        before, answer = super()._encode_pair(context, continuation)
        if not answer and continuation:
            *before, last = self.tok_encode(context + continuation)
            answer = [last]
        return before or [self.prefix_token_id], answer

    def _loglikelihood_tokens(self, requests: list[Any], *_: Any, **__: Any) -> list[tuple[float, bool]]:
        """An answer that is longer than the context is scored a part at a time. An empty one has no parts."""
        size = self.max_length
        pairs = [(context, answer) for _, context, answer in requests]
        parts = [
            [self._scoring_request(context + answer[:at], answer[at : at + size]) for at in range(0, len(answer), size)]
            for context, answer in pairs
        ]
        if n_cut := sum(len(context) + len(answer) > size + 1 for context, answer in pairs):
            self._warn_of_cut(n_cut)
        self._run([state for own in parts for state in own], "Scoring")
        return [
            (
                sum((logprob for state in own for logprob in state.prompt_logprobs), 0.0),
                [_greedy(top) for state in own for top in state.top_logprobs] == answer,
            )
            for own, (_, answer) in zip(parts, pairs, strict=True)
        ]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        """Score whole texts, each in windows that fill the context and score every token once."""
        texts = [
            list(get_rolling_token_windows(self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1))
            for request in requests
        ]
        states = [self._scoring_request(*make_disjoint_window(window)) for windows in texts for window in windows]
        totals = (sum(state.prompt_logprobs) for state in self._run(states, "Scoring"))
        return [sum(islice(totals, len(windows))) for windows in texts]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        prompts = [self.tok_encode(request.args[0]) or [self.prefix_token_id] for request in requests]
        states = [
            self._generating_request(prompt, request.args[1]) for prompt, request in zip(prompts, requests, strict=True)
        ]
        if n_cut := sum(len(state.prompt) < len(prompt) for state, prompt in zip(states, prompts, strict=True)):
            self._warn_of_cut(n_cut)
        return [
            postprocess_generated_text(self._tokenizer.decode(each.completion.tokens), list(each.params.stop), None)
            for each in self._run(states, "Generating")
        ]

    def _scoring_request(self, context: list[int], continuation: list[int]) -> RequestState:
        # The last token is never run, so one more than the context holds can be scored.
        *prompt, last = self._processor.check_ids((context + continuation)[-self.max_length - 1 :])
        return RequestState(
            prompt,
            SamplingParams(max_new_tokens=1, seed=0),
            adapter=self._processor.adapter,
            score_from=len(prompt) + 1 - len(continuation),
            n_top_logprobs=4,
            last_token=last,
        )

    def _generating_request(self, prompt: list[int], settings: dict[str, Any]) -> RequestState:
        options = self._options(settings)
        if (capacity := self.max_length - options["max_new_tokens"]) < 1:
            raise LitModelError(
                f"The task's max_gen_toks of {options['max_new_tokens']} leaves no room for a prompt in a context of "
                f"{self.max_length} (max_seq_length)."
            )
        return self._frontend.make_request(prompt[-capacity:], options, raw=True, adapter_name=self._adapter_name)

    def _options(self, settings: dict[str, Any]) -> dict[str, Any]:
        """A task's generation_kwargs as our sampling options."""
        given: dict[str, Any] = dict(normalize_gen_kwargs(settings))
        known = ("until", "max_gen_toks", "do_sample", *_SAMPLING, *_SEARCH)
        if unknown := [name for name in given if name not in known]:
            raise LitModelError(f"The task's generation option {unknown[0]!r} is not one of: {', '.join(known)}.")
        if given["do_sample"]:  # transformers keeps 50 tokens unless the task or the model says otherwise
            options = {"temperature": 1.0, "top_k": self._processor.defaults.settings.get("top_k", 50)}
            options |= {name: given[name] for name in (*_SAMPLING, *_SEARCH) if name in given}
        else:
            options = {"temperature": 0.0} | {name: given[name] for name in _SEARCH if name in given}
        stop = [text for text in (*given["until"], self._spell(self.eot_token_id)) if text]
        return options | {"max_new_tokens": given["max_gen_toks"], "stop": stop}

    def _run(self, states: list[RequestState], description: str) -> list[RequestState]:
        if not states:
            return states
        ordered = sorted(states, key=lambda state: state.prompt)  # neighbours share the pages of a common prefix
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True)) as progress:
            finishing = self._frontend.run_batch(ordered, self._batch_size)
            for state in progress.track(finishing, total=len(states), description=description):
                if state.error:
                    raise state.error
        return states

    def _render(self, messages: list[dict[str, str]], add_generation_prompt: bool) -> str:
        """With no generation prompt, the task has begun the reply (gen_prefix), so the text stops inside that turn."""
        return self._tokenizer.render_chat(messages, continue_final_message=not add_generation_prompt)

    def _spell(self, token: int) -> str:
        return self._tokenizer.decode([token], skip_special_tokens=False)

    def _warn_of_cut(self, count: int) -> None:
        warnings.warn(f"{count} inputs lost their start, to fit a context of {self.max_length} tokens.", stacklevel=1)


def _greedy(top: TokenLogprobs) -> int:
    """Half precision makes ties, which greedy decoding gives to the lowest id."""
    return min(token for token, logprob in top if logprob == top[0][1])
