import random

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from litmodel.errors import LitModelError
from litmodel.tokenizer import Tokenizer
from litmodel.tokenizer.stream import TextStream

PARTS = ["a", "b", "ab", " ", "  ", "\n", "你", "好", "é", "🦙", "\ufffd", "<s>", "<ü 1>"]


def load(backend, folder):
    backend.add_special_tokens(["<s>"])
    backend.add_tokens([tokenizers.AddedToken("<ü 1>", normalized=False)])
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    """With so few merges that some tokens start or end inside a character."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=262, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(["你好 a 🦙 你 好"], trainer)
    return load(backend, tmp_path_factory.mktemp("byte_level"))


@pytest.fixture(scope="module")
def byte_fallback(tmp_path_factory):
    merges = [("▁", "a"), ("▁", "b"), ("▁", "▁")]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab好", *map("".join, merges)]
    backend = tokenizers.Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    return load(backend, tmp_path_factory.mktemp("byte_fallback"))


@pytest.fixture(params=["byte_level", "byte_fallback"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def pieces_of(stream, ids):
    return [*map(stream.push, ids), stream.flush()]


def test_no_broken_character_and_no_lost_space(tokenizer):
    stream = TextStream(tokenizer)
    pieces = pieces_of(stream, tokenizer.encode("你好 a b 🦙"))
    assert "".join(pieces) == stream.text == "你好 a b 🦙"
    assert pieces[-1] == "" and not stream.stopped


def test_pieces_continue_their_context_to_the_full_decode(tokenizer):
    rng = random.Random(0)
    for _ in range(300):
        prompt = tokenizer.encode("".join(rng.choices(PARTS, k=rng.randrange(3))))
        ids = tokenizer.encode("".join(rng.choices(PARTS, k=8)))
        streamed = "".join(pieces_of(TextStream(tokenizer, context=prompt), ids))
        assert tokenizer.decode(prompt) + streamed == tokenizer.decode(prompt + ids)


def test_random_ids_join_to_the_full_decode(byte_level):
    rng = random.Random(0)
    for _ in range(300):
        ids = rng.choices(range(byte_level.vocab_size + 3), k=20)
        assert "".join(pieces_of(TextStream(byte_level), ids)) == byte_level.decode(ids)


def test_a_completion_keeps_its_leading_space(byte_fallback):
    ids = byte_fallback.encode("b")
    assert TextStream(byte_fallback).push(*ids) == "b"
    assert TextStream(byte_fallback, context=byte_fallback.encode("a")).push(*ids) == " b"


def test_a_character_cut_short_spoils_only_itself(tokenizer):
    assert "".join(pieces_of(TextStream(tokenizer), tokenizer.encode("a\né")[:-1])) == "a\n\ufffd"


def test_no_part_of_a_stop_string_is_streamed(tokenizer):
    a, b = tokenizer.encode("ab")
    stream = TextStream(tokenizer, ["ab"])
    assert (stream.push(a), stream.stopped, stream.push(b), stream.stopped) == ("", False, "", True)
    assert pieces_of(stream, [b]) == ["", ""] and stream.text == ""


def test_a_false_start_is_released(byte_level):
    assert pieces_of(TextStream(byte_level, "ab"), byte_level.encode("baaca")) == ["b", "", "a", "ac", "", "a"]


def test_a_stop_string_does_not_start_in_the_context(byte_level):
    a, b = byte_level.encode("ab")
    assert TextStream(byte_level, ["ab"], context=[a]).push(b) == "b"


def test_text_ends_before_the_earliest_stop_string(tokenizer):
    rng = random.Random(0)
    for _ in range(300):
        stop = ["".join(rng.choices("ab 你", k=rng.randint(1, 3))) for _ in range(2)]
        ids = tokenizer.encode("".join(rng.choices("ab 你", k=12)))
        for count in range(len(ids) + 1):
            text = tokenizer.decode(ids[:count])
            if found := [text.index(string) for string in stop if string in text]:
                break
        stream = TextStream(tokenizer, stop)
        assert "".join(pieces_of(stream, ids)) == text[: min(found, default=None)]
        assert stream.stopped == bool(found)


def test_an_empty_stop_string_is_refused(byte_level):
    with pytest.raises(LitModelError, match="stop string"):
        TextStream(byte_level, ["a", ""])


@pytest.mark.parametrize("part", ["a ", "🦙", "\ufffd", "<s>"])
def test_cost_does_not_grow_with_length(tokenizer, monkeypatch, part):
    decoded, decode, token_bytes = [], tokenizer.decode, tokenizer.token_bytes
    monkeypatch.setattr(tokenizer, "token_bytes", lambda id_, **first: decoded.append(id_) or token_bytes(id_, **first))
    monkeypatch.setattr(tokenizer, "decode", lambda ids: decoded.extend(ids) or decode(ids))
    ids = tokenizer.encode(part * 200)
    pieces_of(TextStream(tokenizer, ["never"]), ids)
    assert len(ids) <= len(decoded) <= 5 * len(ids)
