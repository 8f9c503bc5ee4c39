import json
import shutil

import pytest
import torch
from tiny import DEVICE, EOS, edit_json, load, oracle, save_model

from litmodel import LitModelError
from litmodel.cli.chat import Conversation


@pytest.fixture(scope="module")
def llm(llama):
    return load(llama)


def test_the_three_kinds_of_prompt_agree(llm):
    messages = [{"role": "user", "content": "Hi"}]
    prompts = ["Hi", messages, llm.tokenizer.encode_chat(messages)]
    first, *others = (llm.generate(prompt, max_new_tokens=9) for prompt in prompts)
    assert others == [first, first]
    assert first.finish_reason == "length" and first.text == llm.tokenizer.decode(first.tokens)
    assert llm.generate("Hi", raw=True, max_new_tokens=9).tokens != first.tokens


def test_the_stream_joins_to_the_text(llm):
    options = {"max_new_tokens": 40, "temperature": 1.0, "seed": 3}
    assert "".join(llm.stream("Hi", **options)) == llm.generate("Hi", **options).text != ""


def test_the_repetition_penalty_is_that_of_transformers(llm, llama):
    idx = torch.tensor([[5, 6, 7]], device=DEVICE)
    expected = oracle(llama).generate(idx, max_new_tokens=30, repetition_penalty=1.7)[0, 3:].tolist()
    assert llm.generate([5, 6, 7], max_new_tokens=30, repetition_penalty=1.7).tokens == expected
    assert llm.generate([5, 6, 7], max_new_tokens=30).tokens != expected


def test_a_stop_string_ends_the_text_before_it(llm):
    options = {"max_new_tokens": 40, "temperature": 1.0, "seed": 3}
    text = llm.generate("Hi", **options).text
    stop = next(char for char in text[5:] if char.isascii())
    out = llm.generate("Hi", stop=stop, **options)
    assert (out.text, out.finish_reason) == (text[: text.index(stop)], "stop")


def test_generation_config_gives_the_defaults_and_the_eos(llm, llama, tmp_path):
    asked = {"temperature": 0.7, "top_k": 9, "max_new_tokens": 12}
    expected = llm.generate("Hi", seed=1, **asked).tokens
    file = shutil.copytree(llama, tmp_path / "m") / "generation_config.json"
    file.write_text(json.dumps(asked | {"do_sample": True}))
    assert load(file.parent).generate("Hi", seed=1).tokens == expected
    assert load(file.parent).generate("Hi", temperature=0).tokens == llm.generate("Hi", max_new_tokens=12).tokens

    edit_json(file, eos_token_id=[EOS, expected[4]])
    ended = load(file.parent).generate("Hi", seed=1)
    assert (ended.tokens, ended.finish_reason) == (expected[: expected.index(expected[4]) + 1], "stop")
    assert ended.text == llm.tokenizer.decode(ended.tokens[:-1])
    assert load(file.parent).generate("Hi", seed=1, ignore_eos=True).tokens == expected


def test_the_rest_of_generation_config_is_applied_or_named(llm, llama, tmp_path):
    file = shutil.copytree(llama, tmp_path / "m") / "generation_config.json"
    edit_json(file, num_beams=3, length_penalty=0.5, stop_strings=["zz"], no_repeat_ngram_size=2, typical_p=1.0)
    with pytest.warns(UserWarning, match="sets no_repeat_ngram_size, which"):
        loaded = load(file.parent)
    params = loaded.frontend.make_request("Hi", {}).params
    assert (params.num_beams, params.length_penalty, params.stop) == (3, 0.5, ("zz",))
    assert loaded.generate("Hi", temperature=0, max_new_tokens=5) == llm.generate("Hi", max_new_tokens=5)


def test_a_filter_alone_turns_sampling_on(llm):
    assert len({llm.generate("Hi", top_p=0.95, seed=seed, max_new_tokens=5).text for seed in range(4)}) > 1


def test_the_reply_ends_with_the_context(llama):
    out = load(llama, max_seq_length=10).generate([1] * 7, ignore_eos=True)
    assert (len(out.tokens), out.finish_reason) == (3, "length")


def test_a_model_with_no_tokenizer_takes_ids(llm, llama, tmp_path):
    bare = load(shutil.copytree(llama, tmp_path / "m", ignore=shutil.ignore_patterns("tokenizer*")))
    assert bare.generate([1, 2], max_new_tokens=4).tokens == llm.generate([1, 2], max_new_tokens=4).tokens
    with pytest.raises(LitModelError, match="no tokenizer"):
        bare.generate("Hi")


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_half_precision(precision, llm, llama, kernels):
    half = load(llama, precision=precision, kernels=kernels)
    assert half.model.wte.weight.dtype.itemsize == 2
    logprobs = [model.generate([1, 2, 3], max_new_tokens=2).logprobs for model in (half, llm)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=0.1)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1] * 200, {}, "200 tokens.*128"),
        ([], {}, "empty"),
        ([1, 999], {}, "999.*261"),
        (["a", "b"], {}, "A prompt is"),
        (None, {}, "A prompt is"),
        ("Hi", {"top_p": 2}, "top_p"),
        ("Hi", {"temprature": 1}, "'temprature' is not a sampling option"),
    ],
)
def test_a_bad_request_fails_when_it_is_made(prompt, options, message, llm):
    with pytest.raises(LitModelError, match=message):
        llm.stream(prompt, **options)


@pytest.mark.parametrize(
    "option", [{"precision": "8"}, {"device": "tpu9"}, {"device": "cuda:99"}, {"kernels": "x"}, {"max_seq_length": 129}]
)
def test_a_bad_load_option_is_named(option, llama):
    with pytest.raises(LitModelError, match=next(iter(option))):
        load(llama, **option)


def test_a_cache_too_big_to_allocate_gets_advice(tmp_path):
    llm = load(save_model("llama", tmp_path, max_position_embeddings=2**50))
    with pytest.raises(LitModelError, match="Out of memory.*--max_new_tokens"):
        llm.generate("Hi", max_new_tokens=2**48)


def test_a_conversation_runs_only_new_tokens_and_says_what_a_fresh_start_would(tmp_path):
    llm, lengths = load(save_model("llama", tmp_path, max_position_embeddings=512)), []
    chat = Conversation(llm, "Be brief.")
    llm.model.register_forward_pre_hook(lambda model, inputs: lengths.append(inputs[0].size(1)))
    for turn, text in enumerate(["Hello", "A long turn, so that the cache has to grow. " * 3, "Bye"]):
        lengths.clear()
        reply = "".join(chat.say(text, max_new_tokens=6))
        prefilled, whole = lengths[0], len(llm.tokenizer.encode_chat(chat.messages[:-1]))
        assert prefilled == whole if turn == 0 else prefilled < whole - 35
        assert reply == llm.generate(chat.messages[:-1], max_new_tokens=6).text


def test_a_reply_that_is_cut_short_stays_in_the_conversation(llm):
    chat = Conversation(llm)
    pieces = chat.say("Hello", max_new_tokens=20)
    start = "".join(next(pieces) for _ in range(4))
    pieces.close()
    assert chat.messages[-1] == {"role": "assistant", "content": start}
    assert "".join(chat.say("Go on", max_new_tokens=5)) == llm.generate(chat.messages[:-1], max_new_tokens=5).text
