"""`llm.save` after the user has changed the model: the files are that model, or the change is refused by name."""

from copy import deepcopy
from functools import cache

import pytest
from shrunk import save_shrunk, whole_oracle
from tiny import SIZES, VOCAB, assert_close, assert_same_logits, load, save_model, tokens

from litmodel import LitModelError
from litmodel.model import Norm
from litmodel.quantize import quantize_linear


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: (save_model if name in SIZES else save_shrunk)(name, tmp_path_factory.mktemp("model")))


def setting(**values):
    return lambda model: vars(model.config).update(values)


CHANGES = {
    "one expert": setting(n_expert_per_token=1),
    "activation": setting(activation="relu", norm_eps=0.1),
    "context": setting(block_size=32),
    "residual": setting(residual_scale=0.5),
    "delete": lambda model: model.blocks.pop(0),
    "copy": lambda model: model.blocks.append(deepcopy(model.blocks[0])),
    "repeat": lambda model: model.blocks.append(model.blocks[0]),
    "swap": lambda model: model.blocks.append(model.blocks.pop(0)),
}


@pytest.mark.filterwarnings("error:This family")
@pytest.mark.parametrize(
    ("name", "change"),
    [
        *(("mixtral", change) for change in ("one expert", "activation", "context", "delete", "copy", "repeat")),
        *(("gemma2", change) for change in ("delete", "swap")),  # only every other layer has a window
        ("smollm3", "swap"),
        ("gpt2", "copy"),
        ("gemma-4-26B-A4B", "one expert"),
    ],
)
def test_what_the_family_can_say_opens_in_transformers(name, change, saved, tmp_path):
    llm = load(saved(name))
    CHANGES[change](llm.model)
    llm.save(tmp_path)
    assert_same_logits(llm.model, whole_oracle(tmp_path))
    again, idx = load(tmp_path).model, tokens(1, 12, vocab=VOCAB)
    assert_close(again(idx), llm.model(idx))
    assert again.config.block_size == llm.model.config.block_size


@pytest.mark.parametrize(
    ("name", "change"), [("mixtral", "residual"), ("Qwen3.5-27B", "swap"), ("GLM-4.5-Air", "copy")]
)
def test_what_it_cannot_say_is_saved_in_our_own_format(name, change, saved, tmp_path):
    llm, idx = load(saved(name)), tokens(1, 12, vocab=VOCAB)
    CHANGES[change](llm.model)
    with pytest.warns(UserWarning, match="cannot hold the new .* loads in litmodel only"):
        llm.save(tmp_path)
    assert_close(load(tmp_path).model(idx), llm.model(idx))
    assert load(tmp_path).generate("Hi", max_new_tokens=1, logit_bias={258: 100}).finish_reason == "stop"


class Doubled(Norm):
    def forward(self, x, batch):
        return 2 * super().forward(x, batch)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("mixtral", setting(sliding_window=3), "blocks.0.attn.window is 5, where its config gives 3"),
        ("mixtral", setting(rope_base=5.0), "rope.inv_freq_bits"),
        ("mixtral", setting(vocab_size=300), "wte.weight lacks the shape"),
        ("mixtral", lambda model: setattr(model.blocks[1].attn, "scale", 1.0), "blocks.1.attn.scale is 1.0"),
        ("mixtral", lambda model: model.blocks[1].mlp.experts.pop(2), "lacks blocks.1.mlp.experts.2"),
        ("mixtral", lambda model: setattr(model.ln_f, "__class__", Doubled), "ln_f is a Doubled"),
        ("mixtral", lambda model: setattr(model.ln_f, "forward", lambda x, batch: x), "ln_f.forward was assigned"),
        (
            "mixtral",
            lambda model: (CHANGES["copy"](model), CHANGES["one expert"](model)),
            "blocks.2.config.n_expert_per",
        ),
        ("gemma-4-26B-A4B", CHANGES["swap"], "blocks.0.layer is 1"),
    ],
)
def test_what_no_file_can_say_is_refused_by_name(name, change, message, saved, tmp_path):
    change((llm := load(saved(name))).model)
    with pytest.raises(LitModelError, match=message):
        llm.save(tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (CHANGES["one expert"], "config.n_expert_per_token is no longer the base's"),
        (CHANGES["delete"], "config.n_layer is no longer the base's"),
        (CHANGES["swap"], "blocks.0.norm_1.weight is no longer the base's"),
        (setting(lora_alpha=1), "qkv.scale is 2.0, where its config gives 0.125"),
        (lambda model: quantize_linear(model.blocks[0].attn.proj, "int4"), "attn.proj is no longer the base's"),
    ],
)
def test_an_adapter_has_no_place_for_a_change_to_its_base(change, message, saved, tmp_path):
    (llm := load(saved("mixtral"))).add_lora()
    change(llm.model)
    with pytest.raises(LitModelError, match=message):
        llm.save(tmp_path / "out")


def test_a_setting_takes_effect_after_add_lora(saved):
    plain, adapted, idx = load(saved("mixtral")), load(saved("mixtral")), tokens(1, 9)
    adapted.add_lora()
    for llm in (plain, adapted):
        CHANGES["one expert"](llm.model)
    assert_close(adapted.model(idx), plain.model(idx))
