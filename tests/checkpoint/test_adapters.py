"""Finding an adapter's base, tokenizer and template, in folders and on the Hub."""

import json

import pytest
from stand_in_hub import StandInHub
from tiny import TEMPLATE, VOCAB, assert_same_logits, edit_json, load, save_model
from tiny_adapters import CONFIG, assert_reloads, finetune, save_adapter

from litmodel import LitModelError
from litmodel.checkpoint.load import Checkpoint
from litmodel.tokenizer import Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def test_a_hub_adapter_brings_its_base_at_the_right_revision(llama, tmp_path, cli):
    theirs = save_adapter(llama, tmp_path / "out")
    edit_json(tmp_path / "out" / CONFIG, base_model_name_or_path="owner/base", revision="v1")
    with StandInHub(tmp_path / "home") as hub:
        hub.publish("owner/base", save_model("gpt2", tmp_path / "other"))
        hub.publish("owner/base", llama, revision="v1")
        hub.publish("owner/adapter", tmp_path / "out")
        assert cli("download", "owner/adapter")[0] == 0
        hub.down = True
        assert_same_logits(load("owner/adapter").model, theirs)


@pytest.mark.parametrize("method", ["lora", "adapter_v2"])
def test_a_result_names_its_hub_base_and_runs_from_the_hub(method, llama, tmp_path):
    with StandInHub(tmp_path / "home") as hub:
        hub.publish("owner/base", llama)
        model = finetune("owner/base", tmp_path / "out", method, tokenizer=Tokenizer(llama))
        assert json.loads((tmp_path / "out" / CONFIG).read_text())["base_model_name_or_path"] == "owner/base"
        hub.publish("owner/result", tmp_path / "out")
        assert_reloads(model, "owner/result")


def test_a_base_that_has_moved_can_be_named(llama, tmp_path, cli):
    save_adapter(llama, tmp_path)
    flags = ["--prompt", "Hi", "--max_new_tokens", 8]
    expected = cli("generate", tmp_path, *flags)[1]
    assert expected != cli("generate", llama, *flags)[1]
    edit_json(tmp_path / CONFIG, base_model_name_or_path=str(tmp_path / "gone"))
    status, _, error = cli("generate", tmp_path, *flags)
    assert status == 1 and "gone" in error and "--adapter" in error
    assert cli("generate", llama, "--adapter", tmp_path, *flags)[:2] == (0, expected)


def test_added_tokens_work_with_the_adapter_and_not_without(llama, tmp_path):
    theirs = save_adapter(llama, tmp_path, VOCAB + 2, modules_to_save=["embed_tokens", "lm_head"])
    tokenizer = Tokenizer(llama)
    tokenizer.add_tokens(["<a>", "<b>", "<c>", "<d>"])
    tokenizer.save(tmp_path)
    llm = load(tmp_path)
    assert llm.tokenizer.encode("<d>") == [VOCAB + 1]
    assert llm.generate("<d>", max_new_tokens=3).tokens
    assert_same_logits(llm.model, theirs)
    assert load(llama).model.lm_head.out_features == VOCAB


def test_the_template_is_the_adapters_if_it_has_one(llama, tmp_path):
    save_adapter(llama, tmp_path)
    assert load(tmp_path).tokenizer.chat_template == TEMPLATE
    (tmp_path / "chat_template.jinja").write_text("own")
    assert load(tmp_path).tokenizer.chat_template == "own"


def test_models_and_adapters_are_not_mistaken_for_each_other(llama, tmp_path):
    save_adapter(llama, tmp_path)
    with pytest.raises(LitModelError, match="is an adapter"):
        Checkpoint.open(tmp_path)
    with pytest.raises(LitModelError, match="is a whole model"):
        load(llama, adapter=llama)


def test_our_format_refuses_a_wrong_base_and_a_newer_version(llama, tmp_path):
    finetune(llama, tmp_path / "out", "adapter")
    with pytest.raises(LitModelError, match=r"does not fit .*blocks\.2\..* is absent in the adapter"):
        load(save_model("llama", tmp_path / "other", num_hidden_layers=3), adapter=tmp_path / "out")
    edit_json(tmp_path / "out" / CONFIG, format_version=2)
    with pytest.raises(LitModelError, match=r"format_version 2.*Upgrade"):
        load(tmp_path / "out")
