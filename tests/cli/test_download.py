import json

import pytest
from stand_in_hub import StandInHub


@pytest.fixture
def hub(tmp_path):
    with StandInHub(tmp_path) as hub:
        yield hub


def test_what_was_downloaded_runs_with_the_hub_gone(hub, cli, llama):
    hub.publish("owner/tiny", llama)
    status, folder, _ = cli("download", "owner/tiny")
    assert status == 0 and "snapshots" in folder
    hub.down = True
    flags = ["--prompt", "Hi", "--max_new_tokens", 5]
    assert cli("generate", "owner/tiny", *flags)[:2] == (0, cli("generate", llama, *flags)[1])


@pytest.mark.parametrize("command", [["download"], ["generate", "--prompt", "Hi"]])
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(command, hub, cli):
    hub.publish("owner/other", {"config.json": json.dumps({"model_type": "mamba"}), "model.safetensors": b"big"})
    status, _, error = cli(*command, "owner/other")
    assert status == 1 and "'mamba' is not supported" in error
    assert not any("safetensors" in str(file) for file in hub.fetched)
