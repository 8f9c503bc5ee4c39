"""What a release stored still loads, and its runs still resume. `stored.copy` changes only the paths in the files."""

import shutil

import pytest
import torch
from release import stored
from safetensors.torch import load_file
from tiny import assert_close

RUNS = [
    pytest.param(release, name, about, id=f"{release.name}-{name}")
    for release in stored.RELEASES
    for name, about in stored.read(release / "recorded.json").items()
]


@pytest.mark.parametrize(("release", "name", "about"), RUNS)
def test_results_and_checkpoints_give_the_recorded_logits(release, name, about, tmp_path):
    files, recorded = stored.copy(release, tmp_path), load_file(release / "recorded.safetensors")
    for folder in (files / name / "final", *(files / name).glob("step-*")):
        for quantize in {None, about["quantize"]}:  # the run's settings are beside it, so it needs no flag
            assert_close(stored.logits(stored.load(folder, quantize)), recorded[f"logits/{name}/{folder.name}"])


@pytest.mark.parametrize(("release", "name", "about"), [run for run in RUNS if "losses" in run.values[2]])
def test_a_run_resumes_and_ends_as_the_unbroken_one_did(release, name, about, cli, tmp_path):
    run = stored.copy(release, tmp_path) / name
    unbroken = (run / "final").rename(tmp_path / "unbroken")
    # A run that started afresh would end in the same place. This mark survives only if the state is read.
    state = torch.load(file := run / "step-000002" / "training_state.pt", weights_only=True)
    torch.save(state | {"losses": [99.0, *state["losses"][1:]]}, file)

    status, _, err = cli(about["command"], "--config", run / "settings.yaml", "--resume", "true")
    assert status == 0, err
    history = stored.history(run)
    assert history["losses"] == pytest.approx([99.0, *about["losses"][1:]], abs=2e-5)
    first, *_, last = history["val_losses"]  # those releases did not validate a short run in between
    assert [first, last] == pytest.approx(about["val_losses"], abs=2e-5)
    assert_close(*(stored.load(folder, about["quantize"]).model.state_dict() for folder in (run / "final", unbroken)))


@pytest.mark.parametrize("release", stored.RELEASES, ids=lambda release: release.name)
def test_the_token_cache_is_reused(release, cli, tmp_path):
    files = stored.copy(release, tmp_path)
    run, text, (entry,) = files / "pretrain", files / "text.txt", (files / "tokens").iterdir()
    # The cache does not look inside the text, so with other text there, only its own tokens can give the losses.
    text.write_text(text.read_text()[::-1])
    entry = entry.rename(entry.with_name(stored.cache_entry_name(text, run / "final")))
    shutil.rmtree(run / "final")

    status, _, err = cli("pretrain", "--config", run / "settings.yaml", "--resume", "true")
    assert status == 0, err
    assert list((files / "tokens").glob("*/")) == [entry]
    losses = stored.read(release / "recorded.json")["pretrain"]["losses"]
    assert stored.history(run)["losses"] == pytest.approx(losses, abs=2e-5)


def test_a_released_run_whose_examples_now_come_out_differently_resumes_with_a_note(cli, tmp_path):
    run = stored.copy(stored.FOLDER / "5871a5b", tmp_path) / "lora"
    shutil.rmtree(run / "final")
    state = torch.load(file := run / "step-000002" / "training_state.pt", weights_only=True)
    torch.save(state | {"identity": state["identity"] | {"data": "another hash"}}, file)
    status, _, err = cli("finetune_lora", "--config", run / "settings.yaml", "--resume", "true")
    assert status == 0 and "An earlier release wrote it" in err and "Resuming after step 2" in err
