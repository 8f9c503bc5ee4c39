"""DPO, GRPO and a loss of one's own, through `litmodel.finetune`. TRL is the oracle."""

import json
import math
import re
from pathlib import Path

import datasets
import forked
import numpy as np
import pandas
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
import trl
from safetensors.torch import load_file, save_file
from tiny import TEMPLATE, assert_close, edit_json, load, oracle, save_model
from tiny_adapters import finetune as random_adapter
from torch.utils._python_dispatch import TorchDispatchMode

from litmodel import LitModelError, finetune
from litmodel.kernels.cross_entropy.fallback import chunk_loss
from litmodel.kernels.cross_entropy.head_loss import head_loss
from litmodel.logprobs import pack
from litmodel.train.trainer import Trainer

ENDS_ON_ITS_STOP = TEMPLATE.replace("<|end|>\n", "<|end|>")  # TRL would also learn a newline after the stop token


def message(role, content):
    return [{"role": role, "content": content}]


PAIRS = [
    {"prompt": message("user", q), "chosen": message("assistant", a), "rejected": message("assistant", b)}
    for q, a, b in [("Colour?", "Green.", "No idea at all."), ("Hi", "Hello there!", "Go."), ("2+2?", "4", "55")]
]
PROMPTS = [{"prompt": message("user", text), "letter": letter} for text, letter in [("Go", "e"), ("Say it", "a")]]
GRPO = {"objective": "grpo", "data": PROMPTS, "num_samples": 4, "max_new_tokens": 6}


def low_tokens(completion_ids, **_):
    return [sum(token < 128 for token in ids) / 6 for ids in completion_ids]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model("llama", tmp_path_factory.mktemp("base"), ENDS_ON_ITS_STOP)


@pytest.fixture
def run(base, tmp_path):
    def run(source=base, out="out", train=(), **options):
        quick = {"device": "cpu", "val_fraction": 0, "eval": {"max_new_tokens": 0}}
        options = quick | {"out_dir": tmp_path / out} | options
        return finetune(source, train={"max_steps": 3, "lr": 0.01} | dict(train), **options)

    return run


@pytest.fixture
def updates(monkeypatch):
    """For each optimiser step: its batch, its figures, and the LoRA weights and gradients by PEFT's names."""
    seen, step = [], Trainer.step

    def by_pefts_names(model, get):
        found = {}
        for name, parameter in model.named_parameters():
            if match := re.fullmatch(r"blocks\.(\d)\.attn\.qkv\.(lora_[AB])\.([qv])\w+", name):
                name = "base_model.model.model.layers.{0}.self_attn.{2}_proj.{1}.default.weight".format(*match.groups())
                found[name] = get(parameter).detach().clone()
        return found

    def watched(self, batch, lr):
        weights, gradients = by_pefts_names(self.model, lambda p: p), {}
        note = self.optimizer.optimizer.register_step_pre_hook(
            lambda *_: gradients.update(by_pefts_names(self.model, lambda p: p.grad))
        )
        figures = step(self, batch, lr)
        note.remove()
        seen.append((batch, figures, weights, gradients))
        return figures

    monkeypatch.setattr(Trainer, "step", watched)
    return seen


Q_AND_V = {"lora_key": False, "lora_projection": False, "lora_mlp": False}
UNCLIPPED = {"max_norm": 1e9, "micro_batch_size": 2}


def trl_trainer(kind, base, folder, rows, settings, **more):
    common = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    trainer = getattr(trl, f"{kind}Trainer")(
        oracle(base).cpu(),
        args=getattr(trl, f"{kind}Config")(str(folder), **common, **settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(base),
        peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"]),
        **more,
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def assert_trl_agrees(trainer, inputs, figures, gradients):
    trainer.model.zero_grad()
    (loss := trainer.compute_loss(trainer.model, inputs)).backward()
    assert figures["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert_close(gradients, {name: trainer.model.get_parameter(name).grad for name in gradients})
    assert max(gradient.abs().max() for gradient in gradients.values()) > 1e-3


def test_dpo_gives_the_losses_and_gradients_of_trl(run, base, updates, tmp_path):
    run(objective="dpo", data=PAIRS, beta=0.3, train=UNCLIPPED, **Q_AND_V)
    theirs = trl_trainer("DPO", base, tmp_path, PAIRS, {"beta": 0.3})
    for _, figures, weights, gradients in updates:
        theirs.model.load_state_dict(weights, strict=False)
        assert_trl_agrees(theirs, theirs.data_collator(list(theirs.train_dataset)), figures, gradients)
    assert updates[0][1]["loss"] == pytest.approx(math.log(2)) and updates[-1][1]["accuracy"] == 1


@pytest.mark.parametrize("settings", [{}, {"beta": 0.2, "temperature": 1.3, "num_iterations": 2, "epsilon_high": 0.3}])
def test_grpo_gives_the_advantages_losses_and_gradients_of_trl(settings, run, base, updates, tmp_path):
    run(**GRPO, reward=low_tokens, train=UNCLIPPED | {"max_steps": 2}, **Q_AND_V, **settings)
    sizes = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 6}
    theirs = trl_trainer("GRPO", base, tmp_path, PROMPTS, sizes | settings, reward_funcs=low_tokens)
    generate, last_batch = theirs._generate_single_turn, None

    for batch, figures, weights, gradients in updates:
        theirs.model.load_state_dict(weights, strict=False)
        if batch is not last_batch:  # TRL does all the rest itself, on our rollouts in place of its own
            replies, last_batch = [rollout.completion.tokens for rollout in batch], batch
            theirs._generate_single_turn = lambda *a, ids=replies, **k: (ids, *generate(*a, **k)[1:])
            rows = [PROMPTS[len(rollout.prompt) > 21] for rollout in batch]
            inputs = theirs._generate_and_score_completions(rows)
            assert [rollout.advantage for rollout in batch] == pytest.approx(inputs["advantages"].tolist(), abs=1e-5)
        assert_trl_agrees(theirs, inputs, figures, gradients)
    assert not settings or (updates[-1][1]["clipped"] > 0 and updates[-1][1]["kl"] > 0)


METHODS = [
    {"method": "lora"},
    {"method": "lora", "quantize": "int4"},
    {"method": "adapter"},
    {"method": "adapter_v2"},
    {"method": "full"},
]


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_after_every_update_the_rollouts_have_the_trainers_logprobs(method, run, monkeypatch):
    step, gaps = Trainer.step, []

    def watched(self, batch, lr):
        sampled = torch.tensor([value for rollout in batch for value in rollout.completion.logprobs])
        trained = pack(self.objective.examples(batch), "cpu").logprobs(self.model)
        assert trained.requires_grad
        assert_close(sampled, trained)
        gaps.append(figures := step(self, batch, lr))
        return figures

    monkeypatch.setattr(Trainer, "step", watched)
    run(**GRPO, **method, reward=low_tokens, beta=0.1, train={"activation_checkpointing": True})
    assert gaps[0]["kl"] == pytest.approx(0, abs=1e-6) and gaps[-1]["kl"] > 1e-6  # the model did move


def test_full_grpo_in_bf16_samples_as_its_last_checkpoint_does_in_bf16(run, updates, tmp_path):
    run(**GRPO, reward=low_tokens, method="full", precision="bf16-true", train={"max_steps": 2, "save_interval": 1})
    rollouts = updates[1][0]

    def gap(precision):
        """In each reply's first log-probability, which has no cache before it."""
        llm = load(tmp_path / "out" / "step-000001", precision=precision, device="cpu", kernels="auto")
        logprobs = [llm.logits([each.prompt])[0, -1].float().log_softmax(-1) for each in rollouts]
        return sum(
            abs(row[each.completion.tokens[0]] - each.completion.logprobs[0])
            for row, each in zip(logprobs, rollouts, strict=True)
        )

    assert gap("bf16-true") < gap("32-true") / 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_with_a_factor_for_each_token_the_heads_gradient_is_multiplied_in_half_precision(dtype):
    x, weight = torch.randn(7, 12).to(dtype), torch.randn(61, 12).to(dtype).float().mul(0.25).requires_grad_()
    targets, factors, operands = torch.randint(61, (7,)), 1e-9 * torch.randn(7), []

    class Matmuls(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, arguments=(), options=None):
            if function is torch.ops.aten.addmm_.default:
                operands.extend(arguments[1:])
            return function(*arguments, **options or {})

    losses = head_loss(chunk_loss, x, weight, None, targets, None, chunk_size=3, reduction="none")
    with Matmuls():
        (ours,) = torch.autograd.grad(losses, weight, factors)
    # A CPU widens the operands at the last moment, so it is their values that show their precision.
    assert operands and all(torch.equal(each, each.to(dtype).float()) for each in operands)
    (exact,) = torch.autograd.grad(F.cross_entropy(x.float() @ weight.T, targets, reduction="none"), weight, factors)
    assert (ours - exact).norm() < 2 * torch.finfo(dtype).eps * exact.norm()


def test_grpo_raises_the_reward_and_shows_it(run, capsys):
    final = run(
        **GRPO | {"num_samples": 8, "val_fraction": None, "val_data": PROMPTS},
        reward=low_tokens,
        train={"max_steps": 25, "lr": 0.02},
        method="full",
    )
    rewards = torch.load(final.parent / "step-000025" / "training_state.pt")["losses"]
    assert rewards[0] < 0.7 and sum(rewards[-3:]) / 3 > 0.9
    shown = capsys.readouterr().err
    assert re.search(r"step 2/25  reward 0\.\d+  length \d.*\n  sample: ", shown) and "Validation reward:" in shown


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_dpo_with_every_method(method, run, updates):
    run(objective="dpo", data=PAIRS, **method)
    assert updates[0][1]["loss"] == pytest.approx(math.log(2), abs=1e-5) and updates[-1][1]["loss"] < math.log(2) - 1e-3


def test_going_on_from_an_adapter_the_reference_is_that_adapter_and_shares_the_base(run, base, tmp_path, monkeypatch):
    random_adapter(base, tmp_path / "a", "lora")
    step, losses = Trainer.step, []

    def watched(self, batch, lr):
        reference = dict(self.objective.reference.named_parameters())
        assert {name for name, p in self.model.named_parameters() if p is not reference[name]} == set(self.trained)
        losses.append(figures := step(self, batch, lr))
        return figures

    monkeypatch.setattr(Trainer, "step", watched)
    run(tmp_path / "a", objective="dpo", data=PAIRS)
    assert losses[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


def weights_of(final):
    return load_file(final / "adapter_model.safetensors")


RUNS = {
    "dpo": {"objective": "dpo", "data": PAIRS, "lora_dropout": 0.1},
    "grpo": GRPO | {"reward": low_tokens, "beta": 0.1, "num_iterations": 2},
}


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_equals_an_unbroken_one(name, run, tmp_path):
    options = RUNS[name] | {"train": {"max_steps": 4, "save_interval": 2}}
    expected = weights_of(final := run(**options))
    final.rename(tmp_path / "whole")
    (final.parent / "step-000004").rename(tmp_path / "last")
    with pytest.raises(LitModelError, match="beta was 0.1, and is now 0.5"):
        run(**options | {"beta": 0.5}, resume=True)
    torch.testing.assert_close(weights_of(run(**options, resume=True)), expected, atol=0, rtol=0)


REWARD_FILE = """
def low_tokens(completion_ids, **_):
    return [sum(token < 128 for token in ids) / 6 for ids in completion_ids]

def fussy(completions, letter, trainer_state):
    return [1 / (trainer_state.global_step == 0 or each != "a") for each in letter]
"""


def command(base, folder, rows, *flags):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "rewards.py").write_text(REWARD_FILE)
    flags += "--data", "rows.jsonl", "--out_dir", "cli", "--device", "cpu", "--val_fraction", 0, "--devices", 2
    flags += "--train.max_steps", 3, "--train.lr", 0.01, "--eval.max_new_tokens", 0
    return forked.run("finetune_lora", base, *flags, cwd=folder)


GRPO_FLAGS = "--objective", "grpo", "--num_samples", 4, "--max_new_tokens", 6


@pytest.mark.parametrize("name", RUNS)
def test_two_processes_equal_one(name, run, base, tmp_path):
    flags = (*GRPO_FLAGS, "--reward", "rewards.py:low_tokens", "--beta", 0.1, "--num_iterations", 2)
    status, shown = command(base, tmp_path, RUNS[name]["data"], *(flags if name == "grpo" else ("--objective", "dpo")))
    assert status == 0, shown
    expected = weights_of(run(**RUNS[name] | {"lora_dropout": 0.0}))
    torch.testing.assert_close(weights_of(tmp_path / "cli" / "final"), expected, atol=2e-4, rtol=0)


def test_a_reward_that_raises_in_one_process_stops_all_by_name(base, tmp_path):
    status, shown = command(base, tmp_path, PROMPTS, *GRPO_FLAGS, "--reward", "rewards.py:fussy")
    assert status == 1 and "Traceback" not in shown
    assert re.search(r"error: The reward fussy raised ZeroDivisionError.*rewards.py, line 6.*step-000001", shown)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ([math.nan] * 8, "gave nan for the completion"),
        ([1.0], "1 values for 8"),
        ([None] * 8, "None"),
        ({0: 1}, "a list"),
    ],
)
def test_a_bad_reward_stops_the_run_and_the_run_goes_on_once_it_is_mended(values, words, run, tmp_path):
    def judge(completion_ids, trainer_state):
        return values if broken and trainer_state.global_step == 2 else low_tokens(completion_ids)

    broken = True
    with pytest.raises(LitModelError, match=f"The reward judge .*{words}.*step-000002"):
        run(**GRPO, reward=judge)
    broken = False
    resumed, whole = run(**GRPO, reward=judge, resume=True), run(**GRPO, reward=judge, out="whole")
    torch.testing.assert_close(weights_of(resumed), weights_of(whole), atol=0, rtol=0)


@pytest.mark.parametrize("as_text", [False, True])
def test_rewards_get_the_arguments_of_trl_and_are_summed(as_text, run, updates):
    rows, given = [row | {"prompt": row["prompt"][0]["content"]} for row in PROMPTS] if as_text else PROMPTS, {}

    def one(**arguments):
        given.update(arguments)
        return torch.arange(8)

    async def only_for_e(letter):
        return [2 if each == "e" else None for each in letter]

    run(**GRPO | {"data": datasets.Dataset.from_list(rows)}, reward=[one, only_for_e], train={"max_steps": 1})
    batch = updates[0][0]
    own = [rows[len(rollout.prompt) > 21] for rollout in batch]
    assert (given["prompts"], given["letter"]) == ([row["prompt"] for row in own], [row["letter"] for row in own])
    texts = [rollout.completion.text for rollout in batch]
    assert given["completions"] == (texts if as_text else [message("assistant", text) for text in texts])
    sums = [index + 2 * (row["letter"] == "e") for index, row in enumerate(own)]
    assert [rollout.rewards["reward"] for rollout in batch] == sums


DEMONSTRATIONS = [{"prompt": "Colour?", "completion": "Green."}, {"prompt": "Hi", "completion": "Hello there, you!"}]


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_loss_fn_that_is_the_cross_entropy_trains_as_sft_does(reduction, run):
    def mine(model, batch):
        return F.cross_entropy(batch.logits(model), batch.targets, reduction=reduction)

    ours = run(data=DEMONSTRATIONS, loss_fn=mine, train={"micro_batch_size": 1})
    torch.testing.assert_close(weights_of(ours), weights_of(run(data=DEMONSTRATIONS, out="sft")), atol=2e-4, rtol=0)


def test_a_loss_fn_is_what_is_minimised(run):
    def towards_7(model, batch):
        return -batch.logits(model).log_softmax(-1)[:, 7]

    final = run(data=DEMONSTRATIONS, loss_fn=towards_7, method="full", train={"max_steps": 20})
    assert load(final).generate("Hi", max_new_tokens=1).tokens == [7]


def test_the_function_equals_the_command_and_leaves_the_callers_seed(run, cli, base, tmp_path):
    (file := tmp_path / "rows.json").write_text(json.dumps(DEMONSTRATIONS))
    flags = "--train.max_steps", 3, "--train.lr", 0.01, "--lora_r", 2, "--val_fraction", 0, "--device", "cpu"
    expected = weights_of(
        Path(cli("finetune_lora", base, "--data", file, "--out_dir", tmp_path / "c", *flags)[1].strip())
    )
    state = torch.get_rng_state()
    for data in (file, DEMONSTRATIONS, datasets.Dataset.from_list(DEMONSTRATIONS)):
        torch.testing.assert_close(weights_of(run(data=data, lora_r=2)), expected, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lr": 0.1}, 'train={"lr": ...}'),
        ({"lora_rank": 2}, "lora_rank is not an option. Did you mean lora_r"),
        ({"train": {"max_steps": "3"}}, "train.max_steps must be int"),
        ({"objective": "ppo"}, "sft or dpo or grpo"),
        ({"beta": 0.1}, "beta has no effect with the objective sft"),
        ({"objective": "dpo", "loss_fn": print}, "loss_fn has no effect"),
        ({"objective": "dpo"}, "needs chosen and rejected"),
        ({"objective": "dpo", "strategy": "fsdp"}, "--strategy ddp"),
        ({"data": PAIRS}, "add --objective dpo"),
        ({"data": [{"prompt": "a", "completion": np.float32("nan")}]}, "'completion' is null"),
        ({"data": [{"prompt": "a", "completion": {1, 2}}]}, "is not text"),
        ({"data": {"train": []}}, "one split"),
        ({"data": [{"text": "a"}, "b"]}, "row 2: it must be a dictionary"),
        ({"objective": "grpo"}, "needs a reward"),
        (GRPO | {"reward": "nowhere.py:f"}, "no file .*nowhere.py"),
        (GRPO | {"reward": lambda completions, answer: 0}, "missing a required argument: 'answer'.*letter"),
        (GRPO | {"reward": low_tokens, "num_samples": 1}, "num_samples cannot be 1"),
        ({"loss_fn": lambda model, batch: batch.logits(model)}, "must return a tensor of 25 losses"),
        ({"loss_fn": lambda model, batch: torch.tensor(1.0)}, "has no gradient"),
    ],
)
def test_a_mistake_is_named(options, words, run):
    with pytest.raises(LitModelError, match=words):
        run(**{"data": DEMONSTRATIONS} | options)


USER, GOOD, BAD = message("user", "Q"), message("assistant", "A"), message("assistant", "B")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": USER, "chosen": GOOD, "rejected": BAD},
        {"chosen": USER + GOOD, "rejected": USER + BAD},
        {"prompt": "Q", "chosen": USER + GOOD, "rejected": USER + BAD},
        {"instruction": "Q", "input": "", "chosen": "A", "rejected": "B"},
        {"input": "Q", "chosen": "A", "rejected": "B"},
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "A"},
            "rejected": {"from": "gpt", "value": "B"},
        },
    ],
)
def test_the_shapes_of_a_preference(row, run, capsys):
    assert run(objective="dpo", data=[row], dry_run=True) is None
    shown = re.findall(r"Row 1, (\w+).*\n(.*\n.*\n.*)", capsys.readouterr().out)
    prompt = "<|start|>user\nQ<|end|><|start|>assistant\n"
    assert shown == [("chosen", f"{prompt}«A<|end|>»"), ("rejected", f"{prompt}«B<|end|>»")]


def test_only_what_differs_between_two_conversations_or_texts_is_compared(run, capsys):
    history = USER + message("assistant", "Earlier") + USER
    run(objective="dpo", data=[{"chosen": history + GOOD, "rejected": history + BAD}], dry_run=True)
    run(objective="dpo", data=[{"chosen": "The sky is blue", "rejected": "The sky is red"}], dry_run=True)
    learned = re.findall("«(.*?)<.end.>»", capsys.readouterr().out)
    assert learned == ["A", "B", "blue", "red"]
    with pytest.raises(LitModelError, match="row 1: 'chosen' must be the assistant's reply to a prompt"):
        run(objective="dpo", data=[{"chosen": USER + GOOD, "rejected": message("user", "R") + BAD}])
    with pytest.raises(LitModelError, match="lacks a message of the row's prompt"):
        run(
            objective="dpo",
            data=[{"prompt": message("system", "S") + USER, "chosen": USER + GOOD, "rejected": USER + BAD}],
        )


def test_rows_from_pandas(run, capsys):
    rows = [{"prompt": np.array(USER), "completion": tuple(GOOD), "system": pandas.NA}]
    run(data=rows, dry_run=True)
    assert "learned\n<|start|>user\nQ<|end|><|start|>assistant\n«A<|end|>»" in capsys.readouterr().out


def test_a_base_that_was_trained_on_text_still_gets_a_format_for_conversations(run, tmp_path, capsys):
    on_text = run(save_model("llama", tmp_path / "plain", None), data=[{"text": "abc"}], method="full")
    run(on_text, data=DEMONSTRATIONS, dry_run=True, out="next")
    assert "### Response:\n«Green." in capsys.readouterr().out


def test_the_letter_case_of_a_rewards_column_makes_no_difference(run):
    given = []
    run(**GRPO | {"data": [{"Question": "a", "Answer": "b"}]}, reward=lambda answer: given.extend(answer) or range(4))
    assert given == ["b"] * 12


def save_reciter(folder, pieces, special, opening):
    """A model that says these pieces in turn, from wherever the `opening` of its prompt leaves off. Each is a token."""
    template = ENDS_ON_ITS_STOP.replace("assistant\n{% endif %}", "assistant\n" + opening + "{% endif %}")
    save_model("llama", folder, template, vocab_size=270)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([transformers.AddedToken(each, special=each in special, normalized=False) for each in pieces])
    tokenizer.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    weights = {name: torch.full_like(tensor, "norm" in name) for name, tensor in weights.items()}
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    embedding[:, 0] = 1
    for place, token in enumerate(tokenizer.convert_tokens_to_ids([*pieces, "<|end|>"])):
        head[token, place] = 100
        if place < len(pieces):
            embedding[token] = F.one_hot(torch.tensor(place + 1), embedding.size(1))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


GEMMA_4 = ["<|channel>", "thought\n", "Maybe 5", "<channel|>", "Four"]
THOUGHT = {"content": "Four", "reasoning_content": "Maybe 5"}


@pytest.mark.parametrize(
    ("pieces", "special", "opening", "parts"),
    [
        (GEMMA_4, GEMMA_4[::3], "", THOUGHT),
        (GEMMA_4, GEMMA_4[::3], "<|channel>thought\n", THOUGHT),
        (["[THINK]", "Maybe 5", "[/THINK]", "Four"], ["[THINK]", "[/THINK]"], "", THOUGHT),
        # These markers have text, and a reward that checks the format of a reply looks for it in the content.
        (["<think>", "Maybe 5", "</think>", "Four"], [], "", {"content": "<think>Maybe 5</think>Four"}),
    ],
)
def test_a_reward_can_tell_reasoning_from_the_answer(pieces, special, opening, parts, run, tmp_path):
    rows, given = [{"prompt": "2+2?"}, {"prompt": message("user", "2+2?")}], []

    def look(completions):
        given.extend(completions)
        return [0] * len(completions)

    with pytest.raises(LitModelError, match="Nothing was learned"):
        reciter = save_reciter(tmp_path / "base", pieces, special, opening)
        run(reciter, objective="grpo", data=rows, num_samples=2, reward=look, train={"max_steps": 1})
    assert given.count("".join(pieces).removeprefix(opening)) == given.count([{"role": "assistant"} | parts]) == 2


@pytest.mark.parametrize(
    ("template", "pieces"),
    [
        (
            "gptoss",
            [" to=functions.f", "<|channel|>", "commentary json", "<|message|>", '{"zip": "40213"}', "<|call|>"],
        ),
        ("glm4_7", ["</think>", "<tool_call>", "f<arg_key>zip</arg_key><arg_value>40213</arg_value>", "</tool_call>"]),
    ],
)
def test_a_reward_gets_the_tool_call_that_generating_gives(template, pieces, run, tmp_path):
    special = [each for each in pieces if re.fullmatch(r"<\S+>", each)]
    reciter, given = save_reciter(tmp_path / "base", pieces, special, ""), []
    text = (Path(trl.__file__).with_name("chat_templates") / f"{template}.jinja").read_text()
    (reciter / "chat_template.jinja").write_text(text)
    edit_json(reciter / "config.json", max_position_embeddings=2048)
    schema = {"type": "object", "properties": {"zip": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "f", "description": "F.", "parameters": schema}}]

    def look(completions, completion_ids):
        given.extend(zip(completions, completion_ids, strict=True))
        return [0, 0]

    rows, once = [{"prompt": message("user", "Hi"), "tools": tools}], {"max_steps": 1, "global_batch_size": 1}
    with pytest.raises(LitModelError, match="Nothing was learned"):
        run(reciter, objective="grpo", data=rows, num_samples=2, max_new_tokens=12, reward=look, train=once)
    (reply,), ids = given[0]
    assert [call["function"] for call in reply["tool_calls"]] == [{"name": "f", "arguments": {"zip": "40213"}}]
    assert ids == load(reciter).generate("Hi", tools=tools, max_new_tokens=12).tokens
