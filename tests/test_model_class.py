"""A user's own class goes wherever the stock model does, and is what runs."""

import json
import pickle
import shlex
import shutil
from dataclasses import dataclass

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tiny import DEVICE, assert_close, load, oracle, randomise
from tiny_adapters import save_adapter
from torch import nn

import litmodel
from litmodel import GPT, LitModelError
from litmodel.files import import_file
from litmodel.model import MLP, Attention, Linear
from litmodel.train.dpo import DPO
from litmodel.train.grpo import GRPO

SOURCE = """
from dataclasses import dataclass

import torch
from torch import nn

import litmodel
from litmodel.model import MLP, Attention, Block, Norm


@dataclass(kw_only=True)
class MyConfig(litmodel.Config):
    gain: float = 1.5


class Gated(Attention):
    def __init__(self, gpt, layer):
        super().__init__(gpt, layer)
        n_head, n_embd = gpt.config.n_head, gpt.config.n_embd
        self.gate = nn.Linear(n_embd, n_head)
        self.mix = gpt.make_linear(n_embd, {"up": n_embd}, False)  # LoRA knows the name of this part
        self.q_norm = gpt.make_norm(gpt.config.head_size)  # other families have this name
        self.fixed = nn.Parameter(torch.rand(n_head), requires_grad=False)
        self.register_buffer("ramp", torch.arange(n_head) + 1, persistent=False)
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))
        self.noise = torch.rand(n_head)
        self.rates = torch.linspace(1, 2, n_head).tolist()
        self.squash = lambda x: x.sigmoid()

    def forward(self, x, batch):
        self.steps += self.training and torch.is_grad_enabled()
        q, k, v = self.project(x, batch)
        y = self.attend(*self.rotate(self.q_norm(q, batch), k, v, batch), batch)
        gate = self.squash(self.gate(x)) * self.config.gain + (self.noise + self.fixed / self.ramp).to(x.dtype)
        return self.proj((y * gate[..., None]).flatten(1), batch) + self.mix(x, batch)


class Halved(Block):
    def feed_forward(self, normed, x, batch):
        return super().feed_forward(normed, x, batch) / 2


class Squared(MLP):
    def activate(self, x):
        return super().activate(x).square()


class Shifted(Norm):
    def forward(self, x, batch):
        return super().forward(x, batch) + 0.1


class Mine(litmodel.GPT):
    config_class = MyConfig

    def __init__(self, config):
        super().__init__(config)
        self.shift = nn.Parameter(torch.zeros(config.n_embd))
        nn.init.constant_(self.blocks[1].attn.mix.weight, 0.01)

    def init_weights(self):
        super().init_weights()
        nn.init.constant_(self.blocks[0].attn.gate.bias, 2.0)

    def make_block(self, layer):
        return Halved(self, layer)

    def make_attention(self, layer):
        return Gated(self, layer)

    def make_mlp(self, layer):
        return Squared(self, self.config.intermediate_size)

    def make_norm(self, size):
        return Shifted(self.config, size)

    def predict(self, x, batch):
        return super().predict(x + self.shift.to(x.dtype), batch)


class Other(litmodel.GPT):
    pass
"""
ROWS = [{"prompt": "Say " + "it " * n, "completion": "ab" * (1 + n % 3)} for n in range(4)]
QUIET = {"eval": {"max_new_tokens": 0}, "val_fraction": 0, "device": DEVICE, "kernels": "torch", "precision": "32-true"}
IDX = torch.arange(3, 25, device=DEVICE).view(2, 11)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    (file := tmp_path_factory.mktemp("class") / "mine.py").write_text(SOURCE)
    return file


@pytest.fixture(scope="module")
def Mine(file):
    return import_file(file).Mine


@torch.no_grad()
def logits(model):
    return model.eval()(IDX)


def train(source, out, steps=2, **options):
    """The result's folder, and the model as training left it."""
    seen = []

    def loss_fn(model, micro_batch):
        seen.append(model)
        return -micro_batch.logprobs(model)

    settings = {"max_steps": steps, "lr": 0.01, "lr_warmup_steps": 0, "global_batch_size": 2}
    options = QUIET | {"data": ROWS, "loss_fn": loss_fn, "out_dir": out, "train": settings} | options
    return litmodel.finetune(source, **options), seen[-1] if seen else None


@pytest.fixture(scope="module")
def results(llama, Mine, tmp_path_factory):
    home, options = tmp_path_factory.mktemp("results"), {"model_class": Mine, "model_config": {"gain": 0.7}}
    return {each: train(llama, home / each, method=each, **options) for each in ("lora", "adapter_v2", "full")}


def by_hand(kind, stock, loaded, **own):
    """The class as plain PyTorch builds it, with the stock weights, and with the others from `loaded`."""
    model = kind(kind.config_class(**vars(stock.config) | own)).to(DEVICE)
    model.load_state_dict(loaded.state_dict() | stock.state_dict())
    for block, its in zip(model.blocks, loaded.blocks, strict=True):
        block.attn.noise = its.attn.noise
    return model


def test_it_takes_pretrained_weights_and_keeps_its_own_initialisation(llama, Mine, file, capsys):
    before = torch.get_rng_state()
    model = load(llama, model_class=f"{file}:Mine", model_config={"gain": 3}).model
    assert torch.equal(torch.get_rng_state(), before)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Mine adds 17 tensors") and "blocks.*.attn.gate.weight (x2)" in line
    first, second = (block.attn for block in model.blocks)
    bound = model.config.n_embd**-0.5
    assert 0.9 * bound < first.gate.weight.abs().max() <= bound and not first.gate.weight.equal(second.gate.weight)
    assert (first.gate.bias == 2).all() and (second.mix.weight == 0.01).all() and (first.q_norm.weight == 1).all()
    assert first.mix.weight.std().item() == pytest.approx(0.02, rel=0.1) and not model.shift.any()
    assert first.ramp.tolist() == list(range(1, model.config.n_head + 1))
    assert_close(logits(model), logits(by_hand(Mine, load(llama).model, model, gain=3)))
    assert torch.equal(logits(model), logits(load(llama, model_class=Mine, model_config={"gain": 3}).model))


def test_the_stock_weights_have_no_memory_until_they_are_read(llama):
    seen = []

    class Watched(GPT):
        def init_weights(self):
            seen.extend(parameter.is_meta for parameter in self.parameters() if parameter.ndim == 2)

    assert_close(logits(load(llama, model_class=Watched).model), oracle(llama)(IDX).logits)
    assert seen and all(seen)


@pytest.mark.parametrize("method", ["lora", "adapter_v2", "full"])
def test_a_result_is_the_model_that_was_trained(llama, Mine, results, method):
    folder, trained = results[method]
    loaded, start = load(folder, model_class=Mine).model, load(llama, model_class=Mine).model
    assert loaded.config.gain == 0.7 and loaded.shift.any()
    assert_close(logits(loaded), logits(trained))
    for name in ("gate.weight", "mix.weight", "q_norm.weight", "fixed", "steps"):
        name = f"blocks.0.attn.{name}"
        assert torch.equal(loaded.state_dict()[name], trained.state_dict()[name])
    attention = trained.blocks[0].attn
    assert (attention.gate.bias != 2).all() and attention.steps == 2 and not attention.fixed.requires_grad
    assert torch.equal(trained.wte.weight, start.wte.weight) == (method != "full")


@pytest.mark.parametrize("method", ["lora", "adapter", "adapter_v2"])
def test_a_new_adapter_leaves_every_override_in_effect(llama, Mine, method, tmp_path):
    seen = []

    def loss_fn(model, micro_batch):
        if not seen:
            with torch.no_grad():
                seen.append(model(IDX))
        return -micro_batch.logprobs(model)

    folder, _ = train(llama, tmp_path, 1, method=method, model_class=Mine, loss_fn=loss_fn, seed=0)
    assert_close(seen[0], logits(load(llama, model_class=Mine).model))
    saved = load_file(folder / "adapter_model.safetensors")
    begun_at_zero = [tensor for name, tensor in saved.items() if "lora_B" in name or "adapter_gate" in name]
    assert begun_at_zero and all(tensor.any() for tensor in begun_at_zero)


@pytest.mark.parametrize("method", ["lora", "adapter_v2", "full"])
def test_a_result_needs_its_class(llama, file, results, method):
    folder, _ = results[method]
    with pytest.raises(LitModelError, match=f"made with the class Mine. Give --model_class {file}:Mine"):
        load(folder)
    with pytest.raises(LitModelError, match="made with the class Mine, not Other"):
        load(folder, model_class=f"{file}:Other")
    with pytest.raises((ValueError, KeyError, TypeError), match=r"litmodel|LORA_ON_A_MODEL_CLASS|peft_type"):
        oracle(folder) if method == "full" else peft.PeftModel.from_pretrained(oracle(llama), folder)
    if method == "lora":
        with pytest.raises(KeyError, match="LORA_ON_A_MODEL_CLASS"):
            transformers.AutoModelForCausalLM.from_pretrained(folder)
        with pytest.raises(LitModelError, match="made with the class Mine"):
            load(llama, adapters={"a": folder})
    settings = json.loads(next(folder.glob("config.json" if method == "full" else "adapter_config.json")).read_text())
    assert settings["format_version"] != 1  # which is all that earlier releases read


def test_a_changed_file_loads_with_a_note_unless_its_tensors_differ(results, tmp_path):
    (folder, trained), file = results["lora"], tmp_path / "edited.py"
    file.write_text(SOURCE + "# A comment\n")
    with pytest.warns(UserWarning, match="edited.py has changed since"):
        assert_close(logits(load(folder, model_class=f"{file}:Mine").model), logits(trained))
    file.write_text(SOURCE.replace("self.shift", "self.offset"))
    with pytest.warns(UserWarning), pytest.raises(LitModelError, match="offset is absent in the saved result"):
        load(folder, model_class=f"{file}:Mine")


@pytest.mark.parametrize("method", ["lora", "full"])
def test_resumed_equals_uninterrupted(llama, Mine, file, results, method, tmp_path):
    options = {"method": method, "model_class": Mine, "model_config": {"gain": 0.7}, "resume": True}
    train(llama, tmp_path / "out", 1, **options)
    for change, cause in [
        ({"model_config": {"gain": 1}}, "gain was 0.7, and is now 1"),
        ({"model_class": None, "model_config": None}, "made with the class Mine"),
    ]:
        with pytest.raises(LitModelError, match=cause):
            train(llama, tmp_path / "out", **options | change)
    (edited := tmp_path / "edited.py").write_text(SOURCE + "# A comment\n")
    with pytest.warns(UserWarning, match="edited.py has changed since .*step-000001"):
        folder, _ = train(llama, tmp_path / "out", **options | {"model_class": f"{edited}:Mine"})
    ours, theirs = (load_file(next(each.glob("*.safetensors"))) for each in (folder, results[method][0]))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@pytest.mark.parametrize("method", ["lora", "adapter_v2", "full"])
def test_a_result_can_be_trained_on(Mine, results, method, tmp_path):
    folder, trained = results[method]
    llm = load(folder, model_class=Mine, trainable=True)
    assert_close(logits(llm.model), logits(trained))
    assert llm.model.shift.requires_grad and not llm.model.blocks[0].attn.fixed.requires_grad
    llm.save(tmp_path / "saved")
    assert_close(logits(load(tmp_path / "saved", model_class=Mine).model), logits(trained))
    again, model = train(folder, tmp_path / "out", 1, method="lora" if method == "full" else method, model_class=Mine)
    assert model.blocks[0].attn.steps == 3 and model.config.gain == 0.7
    assert_close(logits(load(again, model_class=Mine).model), logits(model))


@pytest.mark.parametrize("options", [{}, {"quantize": "int8"}, {"precision": "bf16-true"}], ids=str)
def test_add_lora_trains_the_new_parameters_too(llama, Mine, options, tmp_path):
    llm = load(llama, model_class=Mine, **options)
    before = logits(llm.model)
    llm.add_lora()
    assert torch.equal(logits(llm.model), before) and before.dtype == llm.model.dtype
    trained = [parameter for parameter in llm.model.parameters() if parameter.requires_grad]
    llm.logprobs([IDX[0].tolist()])[0].sum().backward()
    torch.optim.Adam(trained, lr=0.01).step()
    assert llm.model.shift.any()
    with pytest.raises(LitModelError, match="shift is trained whole"):
        llm.adapter_disabled()
    llm.save(tmp_path / "saved")
    assert_close(logits(load(tmp_path / "saved", model_class=Mine, **options).model), logits(llm.model))


def test_a_peft_adapter_of_the_base_goes_on_top(llama, Mine, results, tmp_path):
    theirs = save_adapter(llama, tmp_path / "peft")
    theirs.merge_and_unload().save_pretrained(tmp_path / "merged")
    llm = load(llama, model_class=Mine, adapters={"peft": tmp_path / "peft"})
    expected = logits(by_hand(Mine, load(tmp_path / "merged").model, load(llama, model_class=Mine).model))
    assert_close(llm.logits(IDX.tolist(), adapter_name="peft"), expected)
    assert_close(logits(load(tmp_path / "peft", model_class=Mine).model), expected)
    with pytest.raises(LitModelError, match="cannot share a batch: it has its own gain"):
        llm.add_adapter("trained", results["lora"][0])


class Bent(Linear):
    def forward(self, x, batch):
        return super().forward(x, batch).tanh()


class WithBentLayers(GPT):
    def make_linear(self, in_features, parts, bias):
        return (Linear if "head" in parts else Bent)(in_features, parts, bias)


def test_lora_is_never_merged_into_a_layer_that_computes_otherwise(llama, tmp_path, cli):
    folder, trained = train(llama, tmp_path / "out", model_class=WithBentLayers)
    llm = load(folder, model_class=WithBentLayers)
    assert_close(logits(llm.model), logits(trained))
    named = load(llama, model_class=WithBentLayers, adapters={"a": folder})
    assert_close(named.logits(IDX.tolist(), adapter_name="a"), logits(trained))
    with pytest.raises(LitModelError, match="qkv has a forward of its own"):
        llm.save(tmp_path / "saved")
    flags = "--out_dir", tmp_path / "merged", "--model_class", f"{__file__}:WithBentLayers"
    assert "q_proj has a forward of its own" in cli("merge_lora", folder, *flags)[2]


def test_a_layer_that_reads_its_weight_is_not_quantised(llama):
    class Direct(Linear):
        def forward(self, x, batch):
            return x @ self.weight.T

    class WithDirectLayers(GPT):
        def make_linear(self, in_features, parts, bias):
            return Direct(in_features, parts, bias)

    with pytest.raises(LitModelError, match="qkv of WithDirectLayers reads its own weight"):
        load(llama, model_class=WithDirectLayers, quantize="int8")
    with pytest.raises(LitModelError, match="LoRA cannot go on lm_head"):
        load(llama, model_class=WithDirectLayers).add_lora(lora_tokens=[5])


def test_is_trainable_narrows_full_finetuning(llama, tmp_path):
    class OnlyNorms(GPT):
        def is_trainable(self, name):
            return "norm" in name

    folder, trained = train(llama, tmp_path, 1, method="full", model_class=OnlyNorms)
    loaded = load(folder, model_class=OnlyNorms).model
    assert torch.equal(logits(loaded), logits(trained)) and torch.equal(loaded.wte.weight, load(llama).model.wte.weight)


@pytest.mark.parametrize(("objective", "method"), [("dpo", "lora"), ("grpo", "lora"), ("grpo", "full")])
def test_other_objectives_train_it_in_half_precision(llama, Mine, objective, method, tmp_path):
    options = {"data": [{"prompt": "Hi", "chosen": "a", "rejected": "b"}] * 2}
    if objective == "grpo":
        options = {"data": [{"prompt": "Hi"}] * 2, "reward": lambda completions, **_: list(range(len(completions)))}
        options |= {"num_samples": 2, "max_new_tokens": 3}
    options |= {"objective": objective, "method": method, "loss_fn": None, "precision": "bf16-true"}
    folder, _ = train(llama, tmp_path, 1, model_class=Mine, **options)
    assert load(folder, model_class=Mine).model.shift.any()


class Drifting(GPT):
    """Each training pass changes a buffer, a frozen parameter and a setting, and each of those moves the logits."""

    def __init__(self, config):
        super().__init__(config)
        self.gate = nn.Parameter(torch.zeros(config.vocab_size))
        self.frozen = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.register_buffer("passes", torch.zeros(()))
        self.is_annealed, self.kept = False, {"n": 0}

    def transform(self, *args, **kwargs):
        x = super().transform(*args, **kwargs)
        if self.training and torch.is_grad_enabled():
            self.passes += 1
            self.frozen += 1
            self.kept = self.kept | {"n": self.kept["n"] + self.is_annealed, "activations": x}
        return x * (1 + (self.passes + self.frozen + self.kept["n"]).to(x.dtype) / 4) + self.gate[0].to(x.dtype)


def test_the_reference_model_stays_as_it_was_at_step_0_also_after_resuming(llama, tmp_path, monkeypatch):
    references, loss = [], DPO.loss
    monkeypatch.setattr(DPO, "loss", lambda self, *args: references.append(self.reference) or loss(self, *args))
    options = {"data": [{"prompt": "Hi", "chosen": "a", "rejected": "b"}] * 2, "objective": "dpo", "loss_fn": None}
    for steps in (1, 2):
        folder, _ = train(llama, tmp_path / "out", steps, model_class=Drifting, resume=True, **options)
        assert_close(logits(references[-1]), logits(load(llama).model))
    assert load(folder, model_class=Drifting).model.passes == 2


def test_full_grpo_in_half_precision_samples_from_the_model_as_it_now_is(llama, tmp_path, monkeypatch):
    seen, make_batch = [], GRPO.make_batch

    def watched(self, rows, step):
        self.model.is_annealed = True
        batch = make_batch(self, rows, step)
        sampler = self.frontend.model
        assert sampler.dtype == torch.bfloat16 and torch.equal(sampler.gate, self.model.gate)
        seen.append([float(sampler.passes), float(sampler.frozen), sampler.kept["n"]])
        return batch

    monkeypatch.setattr(GRPO, "make_batch", watched)
    options = {"data": [{"prompt": "Hi"}] * 2, "reward": lambda completions: list(range(len(completions)))}
    options |= {"objective": "grpo", "loss_fn": None, "num_samples": 2, "max_new_tokens": 2}
    train(llama, tmp_path, 2, model_class=Drifting, method="full", precision="bf16-true", **options)
    assert seen == [[0, 0, 0], [1, 1, 1]]


class WithOwnLayers(GPT):
    def make_linear(self, *args, **kwargs):
        return OwnLinear(*args, **kwargs)


class OwnLinear(Linear):
    pass


def test_it_can_be_pickled_with_an_adapter_on_it(llama):
    llm = load(llama, model_class=WithOwnLayers)
    llm.add_lora(lora_r=2)
    randomise(llm.model)
    twin = pickle.loads(pickle.dumps(llm))
    assert type(twin.model) is type(llm.model) and torch.equal(logits(twin.model), logits(llm.model))


def test_the_commands_take_it(file, Mine, results, tmp_path, cli):
    (folder, trained), flags = results["lora"], ["--model_class", f"{file}:Mine"]
    assert cli("merge_lora", folder, "--out_dir", tmp_path / "merged", *flags)[0] == 0
    assert_close(logits(load(tmp_path / "merged", model_class=Mine).model), logits(trained))
    asked = ["--prompt", "Hi", "--max_new_tokens", 6, "--kernels", "torch", "--precision", "32-true", "--json"]
    assert "--model_class" in cli("generate", tmp_path / "merged", *asked)[2]
    _, out, _ = cli("generate", tmp_path / "merged", *asked, *flags, "--model_config.gain", 4)
    expected = load(folder, model_class=Mine, model_config={"gain": 4}).generate("Hi", max_new_tokens=6)
    assert json.loads(out)["tokens"] == expected.tokens


class Tiny(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.down = nn.Linear(size, size)

    def forward(self, x, batch):
        return self.down(x).relu()


class WithOwnMLP(GPT):
    def __init__(self, config):
        super().__init__(config)
        self.blocks[1].attn.proj.weight = self.blocks[0].attn.proj.weight

    def make_mlp(self, layer):
        return Tiny(self.config.n_embd)


@pytest.mark.parametrize("name", ["Mine", "WithOwnMLP"])
def test_pretraining_makes_a_result_that_loads_and_resumes(file, name, tmp_path, cli):
    (tmp_path / "text.txt").write_text("abcabd " * 40)
    reference = f"{file if name == 'Mine' else __file__}:{name}"
    shape = {"n_layer": 2, "n_embd": 16, "n_head": 2, "block_size": 16, "tie_embeddings": True}
    settings = {"shape": shape, "model_class": reference, "model_config": {"gain": 2.5} if name == "Mine" else {}}
    settings |= QUIET | {"data": str(tmp_path / "text.txt"), "tokenizer": "bytes", "out_dir": str(tmp_path / "out")}
    (tmp_path / "run.yaml").write_text(json.dumps(settings))
    assert cli("pretrain", "--config", tmp_path / "run.yaml", "--train.max_steps", 1)[0] == 0
    flags = "--config", tmp_path / "out/settings.yaml", "--resume", "--train.max_steps", 2
    status, out, err = cli("pretrain", *flags)
    assert status == 0 and "Resuming after step 1" in err
    model = load(out.strip(), model_class=reference).model
    state = torch.load(tmp_path / "out/step-000002/training_state.pt")["weights"]
    assert all(torch.equal(model.get_parameter(name).cpu(), weight) for name, weight in state.items())
    if name == "Mine":
        assert model.config.gain == 2.5 and model.blocks[0].attn.steps >= 2
    else:
        assert model.blocks[1].attn.proj.weight is model.blocks[0].attn.proj.weight
        with pytest.raises(LitModelError, match="which WithOwnMLP ties to blocks.1.attn.proj.weight"):
            load(out.strip(), model_class=reference, quantize="int8").add_lora()
    try_it = shlex.split(err.partition("Try it: litmodel ")[2].splitlines()[0])
    assert cli(*try_it, "--max_new_tokens", 1, "--kernels", "torch")[0] == 0


class Wider(GPT):
    def make_mlp(self, layer):
        return MLP(self, 7)


class Swapped(GPT):
    def __init__(self, config):
        super().__init__(config)
        self.blocks[1].attn = Attention(self, 1)


class Passing(Attention):
    def forward(self, x, batch):
        return x


class WithoutAttend(GPT):
    def make_attention(self, layer):
        return Passing(self, layer)


@dataclass(kw_only=True)
class NoRope(litmodel.Config):
    rope_layers: tuple = ()


class WithNewDefault(GPT):
    config_class = NoRope


class TwoArguments(GPT):
    def __init__(self, config, size):
        super().__init__(config)


class Broken(GPT):
    def make_norm(self, size):
        return size / 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model_class": "absent.py:Mine"}, "There is no file .*absent.py"),
        ({"model_class": "Mine"}, "must be a class, or be written FILE.py:NAME"),
        ({"model_class": "{file}:Absent"}, "has no class named 'Absent'"),
        ({"model_class": "{file}:Gated"}, "must be a subclass of litmodel.GPT"),
        ({"model_class": "{folder}/raises.py:Mine"}, "raises.py raised KeyError"),
        ({"model_class": litmodel.lora.GPT}, "a finetuning method goes on top of it"),
        ({"model_class": TwoArguments}, "constructor must take only a Config: missing .*'size'"),
        ({"model_class": Broken}, "Building Broken raised ZeroDivisionError"),
        ({"model_class": Wider}, r"weights for blocks.0.mlp.gate_up.weight, but Wider changes its shape from \("),
        ({"model_class": WithOwnMLP}, "weights for blocks.0.mlp.gate_up.weight, but WithOwnMLP lacks it"),
        ({"model_class": Swapped, "method": "adapter"}, "replaces blocks.1.attn after it is made"),
        ({"model_class": "{file}:Mine", "model_config": {"gian": 1}}, "the fields that Mine adds are: gain"),
        ({"model_class": "{file}:Mine", "model_config": {"gain": "x"}}, "gain must be of the type float"),
        ({"model_class": WithoutAttend, "method": "adapter"}, "which blocks.0.attn of WithoutAttend never calls"),
        ({"model_class": WithNewDefault}, r"has the default rope_layers=\(\), but .* has None"),
        ({"model_config": {"gain": 1}}, "Give model_class too"),
    ],
)
def test_bad_input_is_refused_before_the_weights_are_needed(llama, file, options, cause, tmp_path):
    shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "raises.py").write_text("{}['key']")
    if isinstance(given := options.get("model_class"), str):
        options = options | {"model_class": given.format(file=file, folder=tmp_path)}
    with pytest.raises(LitModelError, match=cause):
        train(tmp_path / "model", tmp_path / "out", **options)
