import copy
from functools import partial

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from tiny import DEVICE, VOCAB, assert_close, oracle

from litmodel import GPT, LitModelError
from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.save import save_result
from litmodel.logprobs import cross_entropy, pack
from litmodel.methods import builder
from litmodel.tokenizer import Tokenizer
from litmodel.train.batches import Schedule
from litmodel.train.distributed import make_fabric
from litmodel.train.health import History
from litmodel.train.objectives import SFT, UserLoss
from litmodel.train.settings import RunArgs, TrainArgs
from litmodel.train.state import load_state, state_of
from litmodel.train.trainer import Trainer, load_for_training


def row(length, n_targets):
    return torch.randint(VOCAB, (length,)).numpy(), np.arange(length) >= length - n_targets


def trainer_for(folder, method="lora", precision="32-true", settings=None, objective=None, **args):
    run = RunArgs(precision=precision, device=DEVICE, seed=0, train=TrainArgs(**args))
    fabric, dtype = make_fabric(run)
    build = GPT if method == "full" else builder(method, settings or {})
    model = load_for_training(lambda where: Checkpoint.open(folder).load(where, dtype, build), fabric, run)
    return Trainer(fabric, model, objective or SFT(), run)


def padded(rows):
    """The rows as `transformers` takes them."""
    pad = torch.nn.utils.rnn.pad_sequence
    ids = [torch.tensor(ids, device=DEVICE) for ids, _ in rows]
    labels = [
        t.masked_fill(~torch.tensor(wanted, device=DEVICE), -100) for t, (_, wanted) in zip(ids, rows, strict=True)
    ]
    return {"input_ids": pad(ids, batch_first=True), "labels": pad(labels, batch_first=True, padding_value=-100)}


def test_our_losses_follow_pefts_for_20_steps(llama, tmp_path):
    trainer = trainer_for(llama, micro_batch_size=2)
    save_result(trainer.model, Checkpoint.open(llama), Tokenizer(llama), tmp_path)
    theirs = peft.PeftModel.from_pretrained(oracle(llama), tmp_path, is_trainable=True)
    trained = [parameter for parameter in theirs.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=3e-3, weight_decay=0)

    batches, losses = [[row(12, 1), row(20, 9), row(7, 3)] for _ in range(4)], []
    for rows in batches * 5:
        loss = theirs(**padded(rows)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(trainer.step(rows, 3e-3)["loss"])
        assert losses[-1] == pytest.approx(loss.item(), abs=1e-4)
    assert losses[-4] < losses[0] - 1


@pytest.mark.parametrize("args", [{"micro_batch_size": 1}, {}, {"activation_checkpointing": True}])
def test_rows_with_1_and_9_targets_give_the_gradient_of_one_big_batch(args, llama, monkeypatch):
    monkeypatch.setattr("litmodel.kernels.cross_entropy.LOGITS_AT_ONCE", VOCAB // 4)
    trainer, reference, rows = trainer_for(llama, "full", max_norm=1e9, **args), oracle(llama), [row(6, 1), row(14, 9)]
    monkeypatch.setattr(trainer.optimizer, "zero_grad", lambda: None)
    trainer.step(rows, 0.0)
    reference(**padded(rows)).loss.backward()
    assert_close(trainer.model.wte.weight.grad, reference.model.embed_tokens.weight.grad)
    assert_close(trainer.model.lm_head.weight.grad, reference.lm_head.weight.grad)


def test_the_loss_keeps_one_chunk_of_logits_and_skips_masked_positions(llama, monkeypatch):
    monkeypatch.setattr("litmodel.kernels.cross_entropy.LOGITS_AT_ONCE", 4 * VOCAB)
    model, rows, head_rows, kept = trainer_for(llama, "full").model.cpu(), [row(40, 11), row(30, 8)], [], []
    model.lm_head.register_forward_hook(lambda module, inputs, output: head_rows.append(len(output)))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (kept.append(t.shape), t)[1], lambda t: t):
        cross_entropy(model, pack(rows, "cpu"), "sum")
    assert head_rows == [4, 4, 4, 4, 3]
    assert {shape[0] for shape in kept if shape[1:] == (VOCAB,)} - {model.config.n_embd} == {3}


def test_changing_the_first_packed_row_leaves_the_second_alone(llama):
    model, second = trainer_for(llama).model, row(9, 4)
    packs = [pack([row(7, 2), second], DEVICE) for _ in range(2)]
    a, b = (model(each.idx, cu_seqlens=each.cu_seqlens)[0, 6:] for each in packs)
    assert torch.equal(a, b)
    alone = F.cross_entropy(a[-4:], packs[0].targets[-4:], reduction="sum")
    assert_close(cross_entropy(model, pack([second], DEVICE), "sum"), alone)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
@pytest.mark.parametrize("method", ["lora", "adapter", "adapter_v2", "full"])
def test_after_validation_two_steps_change_every_trainable_tensor_and_no_other(method, precision, llama):
    trainer, rows = trainer_for(llama, method, precision), [row(12, 5), row(9, 3)]
    before = copy.deepcopy(dict(trainer.model.named_parameters()))
    first = trainer.validate(rows)
    for _ in range(2):
        trainer.step(rows, 1e-2 if method == "adapter" else 1e-3)
    changed = {name for name, now in trainer.model.named_parameters() if not torch.equal(now, before[name])}
    assert changed == set(trainer.trained) == set(filter(trainer.model.is_trainable, before))
    assert trainer.validate(rows) < first

    state = state_of(trainer)
    moments = [moment for adam in state["optimizer"]["by_parameter"].values() for moment in adam.values()]
    assert {tensor.dtype for tensor in (*state["weights"].values(), *moments)} == {torch.float32}


def fp16_trainer(folder, scale, objective=None):
    """The command refuses fp16 on a CPU, but the loop is the same there."""
    fabric = Fabric(accelerator="cpu", plugins=MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", scale)))
    load = partial(Checkpoint.open(folder).load, dtype=torch.float16, build=builder("lora", {}))
    run = RunArgs(seed=0)
    return Trainer(fabric, load_for_training(load, fabric, run), objective or SFT(), run)


def test_an_fp16_step_that_overflows_is_skipped_and_idle_even_if_adamw_would_take_it(llama):
    trainer, history = fp16_trainer(llama, 2.0**40), History()
    # On mps, the fused AdamW of torch before 2.13 ignores the scaler's word that a gradient has overflowed.
    trainer.optimizer.optimizer.register_step_pre_hook(lambda adamw, *_: setattr(adamw, "found_inf", None))
    before = copy.deepcopy(trainer.trained)
    for _ in range(2):
        metrics = trainer.step([row(12, 5)], 1e-3)
        history.add(metrics["loss"], [metrics["grad_norm"]], None)
    torch.testing.assert_close(trainer.trained, before, atol=0, rtol=0)
    assert trainer.scaler.get_scale() == 2.0**38
    with pytest.raises(LitModelError, match="Nothing was learned.* 2 of 2 steps, the gradient overflowed fp16"):
        history.require_learning()


def test_an_fp16_gradient_that_no_scale_can_save_is_divergence(llama):
    steep = UserLoss(lambda model, batch: (0 * batch.logprobs(model)).abs().sqrt())
    trainer = fp16_trainer(llama, 2.0, steep)
    trainer.step([row(12, 5)], 1e-3)
    with pytest.raises(LitModelError, match="gradient is not finite"):
        trainer.step([row(12, 5)], 1e-3)


def test_fp16_with_a_gradient_scaler_follows_fp32(llama):
    half, full, rows = fp16_trainer(llama, 2.0**10), trainer_for(llama), [row(12, 5), row(9, 3)]
    load_state(full, state_of(half))
    losses = [[trainer.step(rows, 3e-3)["loss"] for _ in range(4)] for trainer in (half, full)]
    assert losses[0] == pytest.approx(losses[1], abs=0.02) and losses[0][-1] < losses[0][0] - 0.5
    assert state_of(half)["scaler"]["scale"] == 2.0**10


@pytest.mark.parametrize(
    ("n_rows", "args", "steps"),
    [
        (8, {"global_batch_size": 16, "epochs": 1}, 1),
        (36, {}, 50),
        (39800, {}, 2488),
        (8, {"max_steps": 30}, 30),
        (80, {"epochs": 2, "max_steps": 15}, 15),
    ],
)
def test_every_size_of_data_takes_real_steps_and_leaves_warm_up(n_rows, args, steps):
    schedule = Schedule(RunArgs(train=TrainArgs(**args)), n_rows, default_lr=1.0)
    rates = [schedule.lr(step) for step in range(1, schedule.steps + 1)]
    assert (len(rates), max(rates)) == (steps, 1.0)
    assert min(rates) > 0 and rates.index(1.0) <= steps // 10
    epoch = [i for step in range(1, schedule.steps_per_epoch + 1) for i in schedule.batch(step)]
    assert sorted(epoch) == list(range(n_rows))


def test_a_warm_up_longer_than_the_run_is_shortened_aloud():
    with pytest.warns(UserWarning, match="Warming up over 5"):
        assert Schedule(RunArgs(train=TrainArgs(max_steps=10, lr_warmup_steps=100)), 50, 1.0).lr(5) == 1.0
