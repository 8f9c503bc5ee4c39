"""Beam search: keep the `num_beams` likeliest sequences, not only the likeliest token. It equals `transformers`'.

A finished sequence is ranked by log-probability / length ** length_penalty. The search ends when the best live beam,
ranked at its present length, would not displace any of `num_beams` finished ones.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from litmodel.engine.request import RequestState, Sequence, TokenLogprobs


class Beam(NamedTuple):
    score: float  # the sum of the log-probabilities, after any logits processors and repetition penalty
    chosen: TokenLogprobs


class BeamSearch:
    def __init__(self, request: RequestState, first: Sequence) -> None:
        self.request, self.params = request, request.params
        self.live = {first: Beam(0.0, [])}
        self._offers: dict[Sequence, list[Beam]] = {}
        self._finished: list[Beam] = []
        # Each beam offers enough next tokens that `num_beams` can go on, even if every EOS is among the best.
        self._n_offers = max(2, 1 + len(request.eos_ids)) * self.params.num_beams

    @property
    def best(self) -> TokenLogprobs:
        return self._finished[0].chosen

    def offer(self, sequence: Sequence, logprobs: Tensor) -> bool:
        """Note one beam's best next tokens. Returns whether every beam's are in."""
        beam = self.live[sequence]
        processors = self.request.logits_processors
        scores = processors(sequence.tokens, logprobs) if processors else logprobs.clone()
        scores[torch.tensor(sequence.tokens, device=scores.device)] *= float(self.params.repetition_penalty)
        scores, tokens = (scores + beam.score).topk(min(self._n_offers, len(scores)))
        offers = zip(scores.tolist(), tokens.tolist(), logprobs[tokens].tolist(), strict=True)
        self._offers[sequence] = [
            Beam(s, [*beam.chosen, (token, logprob)]) for s, token, logprob in offers if s > -math.inf
        ]
        return len(self._offers) == len(self.live)

    def advance(self) -> list[tuple[Sequence, Beam]]:
        """The beams that go on, each with the sequence that it continues. None do when the search is over."""
        width = self.params.num_beams
        offers = [(parent, beam) for parent in self.live for beam in self._offers.pop(parent)]
        offers.sort(key=lambda offer: -offer[1].score)
        going = []
        for place, (parent, beam) in enumerate(offers[: self._n_offers]):
            if not self.request.would_end([token for token, _ in beam.chosen]):
                going.append((parent, beam))
            elif place < width:
                self._finished.append(beam)
        self._finished = sorted(self._finished, key=self._rank, reverse=True)[:width]
        if going and len(self._finished) == width and self._rank(going[0][1]) <= self._rank(self._finished[-1]):
            return []
        return going[:width]

    def _rank(self, beam: Beam) -> float:
        return beam.score / len(beam.chosen) ** self.params.length_penalty
