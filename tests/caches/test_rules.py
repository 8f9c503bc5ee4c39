"""Each policy keeps what its paper's rule keeps.

The rules are written out here on Python lists, a token at a time. They read the attention weights of `transformers`,
which has no cache here: it runs the whole text again for each token, with a mask for each layer and head.
"""

import math
from functools import partial
from itertools import product

import pytest
import torch
from tiny import DEVICE, VOCAB, assert_close, load, oracle, tokens

LENGTH = 48


def sinks(kept, queries, n_kept):
    """The first four tokens, and the most recent."""
    return kept[:4] + kept[-(n_kept - 4) :]


def h2o(kept, queries, n_kept):
    """Half are the most recent. The others have had the most attention, from all the queries that there were."""
    older, recent = kept[: -(n_kept // 2)], kept[-(n_kept // 2) :]
    totals = [sum(weights.get(position, 0) for weights in queries) for position in older]
    return best(older, totals, n_kept - len(recent)) + recent


def snapkv(kept, queries, n_kept, n_voters):
    """The last few tokens stay, and their queries vote. A token's score is the mean vote of the five around it."""
    older, voters = kept[:-n_voters], kept[-n_voters:]
    votes = [sum(queries[voter][position] for voter in voters) for position in older]
    pooled = [sum(votes[max(0, place - 2) : place + 3]) / 5 for place in range(len(older))]
    return best(older, pooled, n_kept - n_voters) + voters


def best(positions, scores, count):
    return sorted(position for _, position in sorted(zip(scores, positions, strict=True))[-count:])


def follow(rule, model, idx, budget, n_kept):
    """Every token's logits, and by the position before which they fell, what the evictions left: [layer][group]."""
    config = model.config
    layers, groups = range(config.num_hidden_layers), range(config.num_key_value_heads)
    heads_of = torch.arange(config.num_attention_heads).view(len(groups), -1).tolist()
    kept = [[[] for _ in groups] for _ in layers]
    queries = [[[] for _ in groups] for _ in layers]  # for each query so far, the weight that it gave to each position
    masks = torch.full((len(layers), config.num_attention_heads, LENGTH, LENGTH), -math.inf, device=DEVICE)

    def with_mask(attention, args, kwargs):
        T = kwargs["hidden_states"].size(1)
        return args, kwargs | {"attention_mask": masks[attention.layer_idx, None, :, :T, :T]}

    for block in model.model.layers:
        block.self_attn.register_forward_pre_hook(with_mask, with_kwargs=True)

    logits, evictions = [], {}
    for position in range(LENGTH):
        if len(kept[0][0]) == budget:
            kept = [[rule(kept[layer][g], queries[layer][g], n_kept) for g in groups] for layer in layers]
            evictions[position] = kept
        kept = [[[*kept[layer][g], position] for g in groups] for layer in layers]
        for layer, g in product(layers, groups):
            for head in heads_of[g]:
                masks[layer, head, position, kept[layer][g]] = 0

        output = model(idx[:, : position + 1], use_cache=False, output_attentions=True)
        logits.append(output.logits[0, -1])
        for layer, g in product(layers, groups):
            weights = output.attentions[layer][0, heads_of[g], -1].sum(dim=0).tolist()
            queries[layer][g].append({key: weights[key] for key in kept[layer][g]})
    return torch.stack(logits), evictions


def run_ours(model, idx, n_kept, longest_chunk):
    cache, logits, evictions, start = model.make_kv_cache(1, LENGTH), [], {}, 0
    while start < LENGTH:
        end = min(start + cache.make_room(start), start + longest_chunk, LENGTH)
        if cache.evicts_before(start):
            evictions[start] = [positions[0, :, :n_kept, 0].tolist() for positions in cache.positions.values()]
        input_pos = torch.arange(start, end, device=DEVICE)
        logits.append(model(idx[:, start:end], input_pos, input_pos[-1] + 1, kv_cache=cache)[0])
        start = end
    return torch.cat(logits), evictions


@pytest.mark.parametrize(
    ("name", "rule", "budget", "n_kept"),
    [
        ("sinks", sinks, 12, 11),  # a small budget evicts one token at a time, as the papers do
        ("sinks", sinks, 24, 21),
        ("h2o", h2o, 12, 11),
        ("h2o", h2o, 24, 21),
        ("snapkv", partial(snapkv, n_voters=4), 16, 12),
        ("snapkv", partial(snapkv, n_voters=6), 27, 21),
    ],
)
@torch.no_grad()
def test_what_is_kept_and_the_logits_are_those_of_the_rule(name, rule, budget, n_kept, llama):
    idx = tokens(1, LENGTH, vocab=VOCAB)
    logits, evictions = follow(rule, oracle(llama), idx, budget, n_kept)
    assert len(evictions) >= 4
    if name != "sinks":  # or a policy that chose once for all heads would pass
        assert len({tuple(head) for layer in evictions[max(evictions)] for head in layer}) > 2

    model = load(llama, cache=name, cache_budget=budget).model
    for longest_chunk in (1, 5, LENGTH):
        our_logits, our_evictions = run_ours(model, idx, n_kept, longest_chunk)
        assert our_evictions == evictions
        assert_close(our_logits, logits)
