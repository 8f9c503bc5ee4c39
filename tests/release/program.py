"""Programs as a user of 5871a5b would write them. A change that needs them edited would break that user too.

Each takes the folder of a model that is stored in bf16, and returns tensors by name.
"""

import torch
from safetensors.torch import load_file
from torch import nn

from litmodel import LLM
from litmodel.model import GPT, Attention, Batch, Linear

IDX = torch.tensor([[3, 1, 4, 1, 5, 9], [2, 7, 1, 8, 28, 18]])


class ScaledLinear(Linear):
    def __init__(self, in_features, parts, bias):
        super().__init__(in_features, parts, bias)
        self.my_scale = nn.Parameter(torch.linspace(0.5, 1.5, self.out_features))

    def forward(self, x, batch):
        return super().forward(x, batch) * self.my_scale


class FadingAttention(Attention):
    def __init__(self, gpt, layer):
        super().__init__(gpt, layer)
        self.my_fade = nn.Parameter(torch.tensor(0.1 * (layer + 1)))

    def project(self, x, batch):
        q, k, v = super().project(x, batch)
        return 2 * q, k, v.tanh()

    def attend(self, q, k, v, batch):
        return super().attend(q, k, v, batch) / (1 + self.my_fade * batch.input_pos[:, None, None])


class MyGPT(GPT):
    def make_linear(self, in_features, parts, bias):
        if parts.keys() & {"query", "down", "head"}:
            return ScaledLinear(in_features, parts, bias)
        return super().make_linear(in_features, parts, bias)

    def make_attention(self, layer):
        return FadingAttention(self, layer)

    def is_trainable(self, name):
        return ".my_" in name

    def transform(self, ids, batch):
        return super().transform(ids, batch) + 0.1 * batch.input_pos[:, None]

    def predict(self, x, batch):
        return super().predict(x, batch).log_softmax(dim=-1)


def subclass(base):
    loaded = LLM.load(base, device="cpu").model
    model = MyGPT(loaded.config)
    assert not model.load_state_dict(loaded.state_dict(), strict=False).unexpected_keys
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(model.is_trainable(name))

    logprobs = model(IDX)
    nn.functional.nll_loss(logprobs[:, :-1].flatten(0, 1), IDX[:, 1:].flatten()).backward()
    gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    with torch.no_grad():
        batch = Batch.gather(model.eval(), IDX)
        stream = model.transform(IDX.flatten(), batch)
        by_halves = model.predict(stream, batch)
    completion = LLM(model).generate(IDX[0].tolist(), max_new_tokens=4, temperature=0)
    generated = {"tokens": torch.tensor(completion.tokens), "their_logprobs": torch.tensor(completion.logprobs)}
    return {"logprobs": logprobs, "stream": stream, "by_halves": by_halves} | generated | gradients


@torch.no_grad()
def cache_by_hand(base):
    model = LLM.load(base, device="cpu").model
    cache = model.make_kv_cache(2, 8)
    prefill = model(IDX[:, :5], torch.arange(5), torch.tensor(5), kv_cache=cache)
    decode = model(IDX[:, 5:], torch.tensor([5]), torch.tensor(6), kv_cache=cache)

    # Move the second sequence into two pages of another cache, and go on from there.
    pages, table, positions = model.make_kv_cache(3, 4), torch.tensor([[2, 0]]), torch.arange(6)
    slots = pages.slots(torch.zeros_like(positions), positions, table)
    for layer in range(model.config.n_layer):
        k, v = (each[layer][1, :, :6].transpose(0, 1) for each in (cache.k, cache.v))
        keys, values = pages.write(layer, slots, k, v)
    paged = model(torch.tensor([[11]]), torch.tensor([6]), torch.tensor(7), kv_cache=pages, page_table=table)
    room = torch.tensor([cache.room(2, None), pages.room(1, None), pages.room(1, table), pages.row_length])
    logits = {"prefill": prefill, "decode": decode, "paged": paged}
    return logits | {"slots": torch.stack(slots), "room": room, "keys": keys[2], "values": values[2]}


@torch.no_grad()
def edit_weights(base):
    llm = LLM.load(base, device="cpu")
    model, stored = llm.model, load_file(base / "model.safetensors")
    assert {each.dtype for each in stored.values()} == {torch.bfloat16}
    assert {each.dtype for each in (*model.parameters(), *model.state_dict().values())} == {torch.float32}
    assert torch.equal(model.lm_head.weight, stored["lm_head.weight"].float())
    qkv, proj = model.blocks[0].attn.qkv, model.blocks[1].attn.proj
    seen = {"key_weight": qkv.weight[qkv.parts["key"]].clone(), "as_loaded": llm.logits(IDX.tolist())[:, -1]}

    # Each edit is one that bf16 could not hold, and each must reach the next call.
    qkv.weight[qkv.parts["value"]] += 0.0123
    seen["in_place"] = llm.logits(IDX.tolist())[:, -1]
    model.lm_head.weight.data.mul_(1.001)
    seen["through_data"] = llm.logits(IDX.tolist())[:, -1]
    proj.weight = nn.Parameter(proj.weight * 1.01)
    seen["replaced"] = llm.logits(IDX.tolist())[:, -1]
    model.load_state_dict({name: each * 1.001 for name, each in model.state_dict().items()})
    seen["from_a_state_dict"] = llm.logits(IDX.tolist())[:, -1]
    seen["generated"] = torch.tensor(llm.generate(IDX[0].tolist(), max_new_tokens=3, temperature=0).logprobs)
    seen["loaded_again"] = LLM.load(base, device="cpu").logits(IDX.tolist())[:, -1]
    return seen


PROGRAMS = {program.__name__: program for program in (subclass, cache_by_hand, edit_weights)}
