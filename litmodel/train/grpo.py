"""Group Relative Policy Optimization (Shao et al., 2024): sample a group of replies, and move towards its better ones.

    A = (reward - the group's mean) / the group's standard deviation          a reply's advantage
    ρ = π(token) / π_old(token)                                               π_old is the model that sampled it

    loss = -min( ρ A, clip(ρ, 1 - ε, 1 + ε) A ) + β ρ KL(π ‖ π_ref)

As in DAPO (Yu et al., 2025), the loss is a mean over all the tokens of a step, and the clip's top may be set apart.
The engine samples from the very weights that are being trained. Only when all of them are trained in mixed precision
does it get a copy, rounded once a step: the engine would otherwise run in fp32, or round them again for each token.
"""

import copy
import warnings
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from lightning.fabric import Fabric
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from litmodel.data.examples import PromptRow
from litmodel.engine.frontend import Frontend
from litmodel.logprobs import Example, MicroBatch
from litmodel.model import GPT
from litmodel.model_class import ModelClass
from litmodel.ops.watcher import Watcher
from litmodel.sampling import BAD_LOGITS, SamplingParams
from litmodel.scoring.replies import requests_for
from litmodel.scoring.rewards import Rewards, Rollout
from litmodel.train import distributed
from litmodel.train.health import Diverged
from litmodel.train.objectives import SFT, Sums
from litmodel.train.settings import ObjectiveArgs

_ROLLOUTS_AT_ONCE = 256


@dataclass
class GRPO(SFT):
    fabric: Fabric
    frontend: Frontend  # runs the engine on the model that is being trained
    reference: GPT | None  # only the KL term needs it
    rewards: Rewards
    args: ObjectiveArgs
    seed: int
    model_class: ModelClass | None = None  # the user's

    def __post_init__(self) -> None:
        self.main_metric, self.n_updates = "reward", self.args.num_iterations
        if self.n_updates == 1 and (self.args.epsilon_high or self.args.epsilon != ObjectiveArgs.epsilon):
            warnings.warn("epsilon and epsilon_high have no effect unless --num_iterations is 2 or more.", stacklevel=2)
        self.model = self.frontend.model
        self._copied_layout: object = None

    def make_batch(self, rows: list[PromptRow], step: int) -> list[Rollout]:
        """Each process samples and scores its share of the prompts. Step 0 is validation, which needs no groups."""
        group_size = self.args.num_samples if step else 1
        if (dtype := distributed.arithmetic_dtype(self.fabric)) != self.model.dtype:
            self._round_for_sampling(dtype)

        def sample_and_score(share: list[PromptRow]) -> list[list[Rollout]]:
            groups = self._sample(share, group_size, step)
            self.rewards.score(share, groups, step)
            return groups

        groups = distributed.share_out(self.fabric, rows, sample_and_score)
        for group in groups if step else ():
            rewards = np.array([rollout.rewards["reward"] for rollout in group])
            if rewards.min() == rewards.max():  # no reply is better, though their mean may be off by a rounding
                continue
            advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)
            for rollout, advantage in zip(group, advantages, strict=True):
                rollout.advantage = float(advantage)
        return [rollout for group in groups for rollout in group]

    def loss(self, model: GPT, micro_batch: MicroBatch, items: list[Rollout]) -> Sums:
        args, n_tokens = self.args, micro_batch.n_targets
        logprobs = micro_batch.logprobs(model, temperature=args.temperature)

        # In a batch's first update the model is still the one that sampled it, so ρ is 1, and nothing is clipped.
        for rollout, own in zip(items, logprobs.detach().split(n_tokens), strict=True):
            if rollout.old_logprobs is None:
                rollout.old_logprobs = own
        ratio = torch.exp(logprobs - torch.cat([rollout.old_logprobs for rollout in items]))  # type: ignore[misc]
        clipped = ratio.clamp(1 - args.epsilon, 1 + (args.epsilon_high or args.epsilon))

        advantages = logprobs.new_tensor(np.repeat([rollout.advantage for rollout in items], n_tokens))
        sums = {"loss": -torch.minimum(ratio * advantages, clipped * advantages).sum()}
        if self.n_updates > 1:
            sums["clipped"] = (clipped * advantages < ratio * advantages).sum()

        if args.beta and self.reference is not None:
            with torch.no_grad():
                reference = micro_batch.logprobs(self.reference, temperature=args.temperature)
            # Schulman's estimate of the KL divergence from one sampled token: r - log r - 1, with r = π_ref / π.
            log_r = reference - logprobs
            sums["kl"] = (ratio * (log_r.exp() - log_r - 1)).sum()
            sums["loss"] = sums["loss"] + args.beta * sums["kl"]
        return sums

    def _round_for_sampling(self, dtype: torch.dtype) -> None:
        """If only the values of tensors have changed, the copy is kept, and so are the engine's recorded steps."""
        watcher = Watcher.of(self.model)
        watcher.look()
        if watcher.layout is self._copied_layout and not self.model_class:  # a class may keep what no watcher sees
            for rounded, trained in zip(self.frontend.model.parameters(), self.model.parameters(), strict=True):
                rounded.copy_(trained.detach())
            return
        self.frontend.replace_model(self.model)  # frees the last copy first
        self.frontend.replace_model(_rounded_copy(self.model, dtype, self.model_class))
        self._copied_layout = watcher.layout

    def _sample(self, rows: list[PromptRow], group_size: int, step: int) -> list[list[Rollout]]:
        """A group's requests start alike, so prefix caching gives them the same pages of the KV cache."""
        tokenizer, limit = self.frontend.processor().require_tokenizer(), self.frontend.max_seq_length
        if any(len(row.ids) + self.args.max_new_tokens > limit for row in rows):
            cut = f"A prompt and its reply may have {limit:,} tokens together (train.max_seq_length)"
            warnings.warn(f"{cut}, so some replies cannot reach max_new_tokens.", stacklevel=1)

        def params(row: PromptRow, sample: int) -> SamplingParams:
            return SamplingParams(
                max_new_tokens=min(self.args.max_new_tokens, limit - len(row.ids)),
                temperature=self.args.temperature,
                seed=hash((self.seed, step, row.number, sample)),  # so a resumed run, on any devices, samples the same
            )

        groups = [requests_for(row, [params(row, sample) for sample in range(group_size)], tokenizer) for row in rows]
        for finished in self.frontend.run_batch([each for group in groups for each in group], _ROLLOUTS_AT_ONCE):
            if str(finished.error) == BAD_LOGITS:
                raise Diverged("The logits are not finite")
            if finished.error:
                raise finished.error
        return [[Rollout(each.prompt, each.completion) for each in group] for group in groups]

    def examples(self, items: list[Rollout]) -> list[Example]:
        rows = [np.array(rollout.prompt + rollout.completion.tokens) for rollout in items]
        return [(ids, np.arange(len(ids)) >= len(rollout.prompt)) for ids, rollout in zip(rows, items, strict=True)]

    def why_idle(self, batch: list[Rollout]) -> str | None:
        if any(rollout.advantage for rollout in batch):
            return None
        way_out = "check the reward on the samples shown, or raise --num_samples or --max_new_tokens"
        return f"all the replies to a prompt got the same reward ({way_out})"

    def describe(self, batch: list[Rollout]) -> dict[str, Any]:
        names = dict.fromkeys(name for rollout in batch for name in rollout.rewards)
        metrics = {name: fmean(each.rewards[name] for each in batch if name in each.rewards) for name in names}
        length = fmean(len(rollout.completion.tokens) for rollout in batch)
        return metrics | {"length": length, "sample": batch[0].completion.text}

    def prompt_of(self, row: PromptRow) -> list[int]:
        return row.ids


def _rounded_copy(model: GPT, dtype: torch.dtype, own: ModelClass | None) -> GPT:
    """The model as it would load in that precision, where buffers and the parameters that a class adds keep theirs."""
    parameters = {}
    for name, parameter in model.named_parameters():
        values = parameter.detach() if own and name in own.added else parameter.detach().to(dtype)
        parameters[id(parameter)] = nn.Parameter(values, requires_grad=False)
    with _SharingTensors():
        twin = copy.deepcopy(model, memo=parameters).eval()
    twin.dtype_holder = twin.dtype_holder.to(dtype)
    if own:
        for within in ("", *(f"blocks.{layer}" for layer in range(len(twin.blocks)))):
            own.place(twin, within, twin.device, dtype)
    return twin


class _SharingTensors(TorchFunctionMode):
    """Under it, `deepcopy` shares the memory of tensors. So a copy sees a buffer change as the model trains."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].detach() if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})
