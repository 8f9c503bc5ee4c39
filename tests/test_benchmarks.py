"""What `scripts/gpu_report.py --tiny` leaves out: that the sides do the same work, and what happens when one breaks."""

import importlib
import os
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from tiny import DEVICE, assert_same_logits, save_model

from litmodel import Config

TINY = Namespace(shape="tiny", device=DEVICE, precision="32-true")


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "scripts")

    def with_arguments(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        return importlib.import_module(name)

    return with_arguments


@pytest.mark.parametrize("shape", ["llama-3.1-8b", "llama-3.2-1b", "qwen3-0.6b"])
def test_both_sides_make_the_same_random_model(script, monkeypatch, shape):
    models = script("bench_models")
    sizes = {"vocab_size": 512, "n_layer": 2, "n_embd": 64, "n_head": 4, "n_query_groups": 2, "intermediate_size": 128}
    shrunk = Config(**vars(models.read_shape(shape)) | sizes | {"expert_size": 0})
    monkeypatch.setattr(models, "read_shape", lambda name: shrunk)
    assert_same_logits(models.load_ours(TINY), models.load_theirs(TINY))


def test_both_sides_of_finetuning_have_the_same_first_loss(script, tmp_path):
    model = save_model("llama", tmp_path, max_position_embeddings=512)
    sizes = {"batch_size": 4, "micro_batch_size": 3, "rank": 2, "steps": 1}
    bench = script("bench_finetune")
    args = vars(TINY) | sizes | {"shape": None, "model": model, "data": bench.EXAMPLE_FILE}
    args |= {"seq_length": None, "quantize": []}
    sides = bench.sides(Namespace(**args))
    ours, theirs = (bench.measure(Namespace(**args, side=side))["first_loss"] for side in sides)
    assert ours == pytest.approx(theirs, rel=1e-4)


def test_a_missing_peer_is_skipped_by_name(script, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(script("bench_common"), "PEERS", tmp_path)
    sizes = "--shape", "tiny", "--device", "cpu", "--contexts", 9, "--new_tokens", 4, "--repeats", 1
    script("bench_generate", *sizes, "--parts", "speed", "--peers", "litgpt", "llama.cpp").main()
    printed = capsys.readouterr().out
    assert "install_peers litgpt" in printed and "install_peers llama.cpp" in printed
    assert printed.count("| litmodel, int4 |") == 2


def test_the_memory_and_the_speed_of_caches_are_measured(script, llama, capsys):
    sizes = "--gemma", "tiny", "--length", "700", "--context", "60", "--cache_budget", "32", "--new_tokens", "4"
    bench = script("bench_cache", "--model", str(llama), "--repeats", "1", *sizes)
    found = bench.peak_above_the_model("tiny", 700)
    assert found["cache"] == (700 + 5 * 32) * 2 * 256 * 4 / 1e6
    sys.argv += ["--parts", "speed"]
    bench.main()
    assert all(f"| {name}, after 60 |" in out for out in [capsys.readouterr().out] for name in ("h2o", "int8"))


def test_bandwidth_counts_the_head_and_not_the_embedding(script, capsys):
    model, bench = script("bench_models").load_ours(TINY), script("bench_generate")
    n_bytes = sum(parameter.nbytes for parameter in model.parameters()) - model.wte.weight.nbytes
    bench.report_bandwidth({"ours": model}, {"ours": [3.0]}, ceiling=4 * n_bytes)
    assert "| 75% |" in capsys.readouterr().out


def test_copy_bandwidth_counts_the_read_and_the_write_of_the_best_round(script, monkeypatch):
    bench = script("bench_generate")
    monkeypatch.setattr(bench, "now", iter([0, 4, 4, 6, 6, 9, 9, 14, 14, 20]).__next__)  # the best takes 2 s
    assert bench.copy_bandwidth(torch.device("cpu"), 1000) == 20 * (1000 + 1000) / 2


def test_the_report_goes_on_after_a_part_breaks_or_hangs(script, monkeypatch, tmp_path):
    report = script("gpu_report", "--tiny", "--out_dir", tmp_path)
    a_side_breaks = "import sys; sys.path.append('scripts'); import bench_common as b; b.take_turns({'x': [].pop}, 1)"
    parts = [
        report.Part("exits", 60, "-c 'exit(3)'", ""),
        report.Part("hangs", 3, "-c 'import os, time; print(\"pid\", os.getpid()); time.sleep(99)'", ""),
        report.Part("side", 60, f'-c "{a_side_breaks}"', ""),
        report.Part("works", 60, "-c 'print(6 * 7)'", ""),
    ]
    monkeypatch.setattr(report, "plan", lambda: parts)
    assert report.main() == 1
    text = (tmp_path / "report.md").read_text()
    for words in ("meaningless", "exits: failed", "hangs: ran out of time", "side: failed", "works: ok", "\n42\n"):
        assert words in text
    with pytest.raises(ProcessLookupError):
        os.kill(int(text.split("\npid ")[1].split()[0]), 0)


def test_attention_over_the_whole_cache_equals_the_trimmed(script):
    pytest.importorskip("matplotlib")
    load = script("bench_models").load_ours
    logits = []
    for model in (load(TINY), load(TINY, script("plot_trimming").WholeCacheGPT)):
        cache, idx = model.make_kv_cache(1, 16), torch.arange(3, device=DEVICE)
        for buffer in (*cache.k, *cache.v):
            buffer.zero_()
        logits.append([model(token.view(1, 1), token.view(1), kv_cache=cache) for token in idx])
    torch.testing.assert_close(*logits)


def test_the_plot_shows_the_times_that_are_printed(script, tmp_path, capsys, monkeypatch):
    figure, drawn = pytest.importorskip("matplotlib.figure").Figure, []
    save = figure.savefig
    monkeypatch.setattr(
        figure, "savefig", lambda self, *a, **k: (drawn.extend(self.axes[0].lines), save(self, *a, **k))
    )
    script("plot_trimming", "--shape", "tiny", "--cache", 64, "--points", 2, "--out", tmp_path / "plot.png").main()
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("|")][2:]
    printed = torch.tensor([[float(cell) for cell in row] for row in rows])
    assert len(drawn) == 2 and (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    for column, line in enumerate(drawn, start=1):
        torch.testing.assert_close(torch.tensor(line.get_xydata()).float(), printed[:, [0, column]], atol=0, rtol=1e-3)


def test_random_weights_are_made_in_the_precision_asked_for(script):
    args, models = Namespace(**vars(TINY) | {"precision": "bf16-true"}), script("bench_models")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        model = models.load_ours(args)
    filled = {event.input_dtypes[0] for event in profile.events() if event.name == "aten::normal_"}
    assert filled == {"c10::BFloat16"} and model.dtype == torch.bfloat16
