"""A row gives one prompt: in finetuning, in DPO, in GRPO and in `generate --prompts`. `transformers` is the oracle."""

import json
import random
import re
import shutil

import pytest
import tokenizers
import torch
import yaml
from tiny import TEMPLATE, edit_json, load, save_model
from transformers import AutoTokenizer

from litmodel import LitModelError, finetune
from litmodel.data.examples import choose_template, encode_rows
from litmodel.data.rows import Rows
from litmodel.tokenizer import Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SHOWS_EVERYTHING = "{{ bos_token }}{{ mood }}{% for t in tools or [] %}{{ t.function.name }}{% endfor %}" + TEMPLATE
# As Mistral v0.3's does, it puts the tools before the last question, and the system text into it until it is answered.
MOVES_THEM = (
    "{{ bos_token }}{{ mood }}{% set asked = messages | selectattr('role', 'eq', 'user') | list %}"
    "{% for m in messages %}{% if m.role == 'user' %}"
    "{% if m is sameas asked[-1] %}{% for t in tools or [] %}{{ t.function.name }}{% endfor %}{% endif %}<|start|>"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} // {% endif %}{{ m.content }}:"
    "{% elif m.role == 'assistant' %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
)
IGNORES_SYSTEM = SHOWS_EVERYTHING.replace("in messages", "in messages if m.role != 'system'")
TOOLS = [{"type": "function", "function": {"name": "add"}}]
QUICK = {"device": "cpu", "val_fraction": 0}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def write(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model("llama", tmp_path_factory.mktemp("base"), max_position_embeddings=8192)


@pytest.fixture
def with_template(base, tmp_path):
    def make(template):
        edit_json(shutil.copytree(base, tmp_path / "model") / "tokenizer_config.json", chat_template=template)
        return tmp_path / "model"

    return make


@pytest.fixture
def assert_generates_from(cli):
    """That `generate --prompts` gives each row the log-probabilities that follow these tokens."""

    def check(prompts, model, file, *flags):
        options = ["--max_new_tokens", 2, "--ignore_eos", "--precision", "32-true", "--kernels", "torch"]
        status, out, error = cli("generate", model, "--prompts", file, *options, *flags)
        assert status == 0, error
        lines = [json.loads(line) for line in out.split("\n")[:-1]]
        for line, expected in zip(
            lines, load(model).generate_batch(prompts, max_new_tokens=2, ignore_eos=True), strict=True
        ):
            assert line["logprobs"] == pytest.approx(expected.logprobs, abs=2e-5), line
        return lines, error

    return check


@pytest.fixture
def preview(base, capsys):
    """The examples that a dry run shows."""

    def show(*rows, model=base, **options):
        finetune(model, data=list(rows), dry_run=True, **QUICK, **options)
        shown = capsys.readouterr().out.partition("\n\nExamples to train on")[0]
        return re.split(r"\n\nRow \d.*\n", shown)[1:]

    return show


def training_prompts(model, file, objective):
    """For each row, the tokens before its last reply. A pair's two replies must follow the same ones."""
    rows, tokenizer = Rows(file, objective=objective), Tokenizer(model)
    tokenizer.chat_template = choose_template(rows, tokenizer)
    examples, prompts = encode_rows(rows, tokenizer, 8192), {}
    for row, (ids, is_target) in zip(examples.row_indices, examples, strict=True):
        starts = [index for index in range(1, len(ids)) if is_target[index] and not is_target[index - 1]]
        prompt = ids[: starts[-1] if starts else None].tolist()
        assert objective == "sft" or prompts.get(row, prompt) == prompt
        prompts[row] = prompt
    return list(prompts.values())


def random_row(rng):
    """One prompt in one of its spellings: as a demonstration, as a pair, and as `transformers` takes it."""

    def words():
        return " ".join(rng.choices(["é", "why", "2+2", "a\nb", "{x}", '"no"'], k=rng.randint(1, 3)))

    def maybe(value):
        return value if rng.random() < 0.4 else None

    def spelled(messages):
        key = rng.choice(["text", "value"])
        spell = rng.choice(
            [
                lambda m: m,
                lambda m: say(
                    m["role"], [{"type": "text", key: text} for text in (m["content"][:1], m["content"][1:])]
                ),
                lambda m: {
                    "from": {"user": "human", "assistant": "gpt"}.get(m["role"], "system"),
                    "value": m["content"],
                },
            ]
        )
        return [spell(message) for message in messages]

    system, context, start = maybe(words()), maybe(words()), maybe("It is")
    question, history = words(), [[words(), words()] for _ in range(rng.choice([0, 0, 1, 2]))]
    turns = [say(role, text) for pair in history for role, text in zip(("user", "assistant"), pair, strict=True)]
    turns.append(say("user", f"{question}\n\n{context}" if context else question))
    opening, begun = [say("system", system)] * bool(system), [say("assistant", start)] * bool(start)
    around = {"tools": maybe(TOOLS), "chat_template_kwargs": maybe({"mood": "calm"})}
    good, bad = (f"{start or ''} {text}" for text in ("GOLD", "BAD"))

    shape = rng.choice(["columns", "prompt", "messages", "whole", "nested"])
    if shape == "columns":
        row = {rng.choice(["prompt", "Instruction", "question"]): question, rng.choice(["input", "context"]): context}
        row |= {"history": history, rng.choice(["system", "sys_prompt"]): system, "reply_start": start}
        demonstration, pair = row | {"output": good}, row | {"chosen": good, "rejected": bad}
    elif shape == "prompt":
        row = {"prompt": spelled(opening + turns + begun)}
        demonstration = row | {"completion": [say("assistant", " GOLD")]}
        pair = row | {"chosen": " GOLD", "rejected": say("assistant", " BAD")}
    else:
        row = {"system": system, "reply_start": start} | rng.choice([{}, {"prompt": turns[-1]["content"]}])
        chosen, rejected = ([say("assistant", text)] for text in (good, bad))
        demonstration = row | {rng.choice(["messages", "conversations"]): spelled(turns + chosen)}
        pair = {
            "messages": row | {"messages": spelled(turns), "chosen": chosen, "rejected": rejected},
            "whole": row | {"chosen": spelled(turns + chosen), "rejected": spelled(turns + rejected)},
            "nested": row | {"preferred_output": chosen, "non_preferred_output": rejected},
        }[shape]
    pair |= {"input": {"messages": turns} | around} if shape == "nested" else around
    options = {"tools": around["tools"], "add_generation_prompt": not start, "continue_final_message": bool(start)}
    return demonstration | around, pair, (opening + turns + begun, options | (around["chat_template_kwargs"] or {}))


@pytest.mark.parametrize("template", [SHOWS_EVERYTHING, MOVES_THEM, IGNORES_SYSTEM], ids=["usual", "moves", "ignores"])
def test_any_row_gives_every_command_the_prompt_of_transformers(
    template, with_template, assert_generates_from, tmp_path
):
    rng, model = random.Random(len(template)), with_template(template)
    demonstrations, pairs, meanings = zip(*(random_row(rng) for _ in range(40)), strict=True)
    theirs, expected = AutoTokenizer.from_pretrained(model), []
    for messages, options in meanings:
        if template == IGNORES_SYSTEM and messages[0]["role"] == "system":  # then it joins the first question
            messages = [say("user", f"{messages[0]['content']}\n\n{messages[1]['content']}"), *messages[2:]]
        expected.append(theirs.apply_chat_template(messages, **options)["input_ids"])

    for rows, objective in [(demonstrations, "sft"), (pairs, "dpo")]:
        file = write(tmp_path / f"{objective}.jsonl", rows)
        assert training_prompts(model, file, objective) == expected
        assert training_prompts(model, file, "grpo") == expected
        assert_generates_from(expected, model, file)


@pytest.mark.parametrize("objective", ["sft", "grpo"])
def test_a_base_with_no_template_is_prompted_as_it_was_trained(
    objective, with_template, assert_generates_from, tmp_path, capsys
):
    model, row = with_template(None), {"instruction": "Which?", "context": "It is 48.", "output": "GOLD"}
    file = write(tmp_path / "a.jsonl", [row])
    text = "Which?\n\nIt is 48."
    if objective == "sft":
        text, options = f"### Instruction:\n{text}\n\n### Response:\n", {}
    else:
        options = {"reward": lambda completion_ids: map(sum, completion_ids), "num_samples": 2, "max_new_tokens": 2}
        assert_generates_from([Tokenizer(model).encode(text)], model, file)
    options |= {"out_dir": tmp_path / "out", "train": {"max_steps": 1}, "eval": {"max_new_tokens": 1}}
    final = finetune(model, data=file, objective=objective, **QUICK, **options)
    assert capsys.readouterr().err.count(f"Prompt: {' '.join(text.split())}\n") == 2  # the sample before, and after
    assert training_prompts(model, file, objective) == [Tokenizer(model).encode(text)]
    assert_generates_from([Tokenizer(model).encode(text)], final, file)


def test_the_gold_reply_stays_out_of_the_prompt_and_the_context_goes_in(base, assert_generates_from, tmp_path):
    rows = [
        {"messages": [say("user", "Which?\n\nIt is 48."), say("assistant", "48")]},
        {"prompt": "Which?", "context": "It is 48."},
        {"prompt": "Which?", "input": "It is 48.", "id": 7},
        {"instruction": "Which?", "input": "It is 48.", "output": "48"},
    ]
    prompt = Tokenizer(base).encode("<|start|>user\nWhich?\n\nIt is 48.<|end|>\n<|start|>assistant\n")
    lines, notes = assert_generates_from([prompt] * 4, base, write(tmp_path / "test.jsonl", rows))
    assert all(row.items() <= line.items() for row, line in zip(rows, lines, strict=True))
    assert "not in the prompt: 'id'." in notes

    (file := tmp_path / "test.csv").write_text("Q,Passage,A\nWhich?,It is 48.,48\n")
    assert_generates_from([prompt], base, file, "--columns", '{"prompt": "Q", "input": "Passage", "completion": "A"}')


def test_flags_give_what_a_row_lacks(with_template, assert_generates_from, tmp_path):
    model = with_template("{{ tone }}" + SHOWS_EVERYTHING)
    own = {"messages": [say("system", "Own"), say("user", "Q")], "reply_start": "B", "tools": []}
    file = write(
        tmp_path / "a.jsonl",
        [{"prompt": "Q"}, own | {"chat_template_kwargs": {"mood": "M"}}, {"prompt": "Q", "raw": True}],
    )
    flags = ["--sys_prompt", "S", "--reply_start", "A", "--chat_template_kwargs", '{"tone": "T", "mood": "-"}']
    form = "T<|bos|>{}<|start|>system\n{}<|end|>\n<|start|>user\nQ<|end|>\n<|start|>assistant\n{}"
    texts = [form.format("-add", "S", "A"), form.format("M", "Own", "B"), "Q"]
    tools = write(tmp_path / "tools.json", [TOOLS])
    assert_generates_from([Tokenizer(model).encode(text) for text in texts], model, file, *flags, "--tools", tools)


def turn(role, text):
    return f"<|start|>{role}\n{text}<|end|>\n"


def test_a_pair_keeps_its_prompt_though_the_first_row_has_none(preview):
    first = {"chosen": "The sky is blue", "rejected": "The sky is red"}
    shown = preview(first, {"prompt": "A long question?", "chosen": "Yes", "rejected": "No"}, objective="dpo")
    assert shown[0] == "The sky is «blue<|end|>»"
    assert shown[2] == turn("user", "A long question?") + "<|start|>assistant\n«Yes<|end|>»"


def test_openais_preference_row(preview):
    row = {"input": {"messages": [say("user", "Q")], "tools": [], "parallel_tool_calls": True}}
    row |= {"preferred_output": [say("assistant", "A")], "non_preferred_output": [say("assistant", "B")]}
    assert preview(row, objective="dpo") == [f"{turn('user', 'Q')}<|start|>assistant\n«{text}<|end|>»" for text in "AB"]


def test_loss_weight_0_and_content_under_value(preview):
    turns = [say("user", "2+2?"), say("assistant", "Five", loss_weight=0), say("user", "Again.")]
    (shown,) = preview({"messages": [*turns, say("assistant", [{"type": "text", "value": "Four"}], loss_weight=1.0)]})
    assert shown == "".join(turn(m["role"], m["content"]) for m in turns) + "<|start|>assistant\n«Four<|end|>»"


def test_each_reply_follows_its_own_prompt_where_a_template_moves_the_system_text(preview, with_template):
    messages = [say("system", "S"), say("user", "Q"), say("assistant", "A"), say("user", "R"), say("assistant", "B")]
    assert preview({"messages": messages, "tools": TOOLS}, model=with_template(MOVES_THEM)) == [
        "<|bos|>add<|start|>S // Q:«A<|end|>»",
        "<|bos|><|start|>Q:A<|end|>add<|start|>S // R:«B<|end|>»",
    ]


def test_the_start_of_a_reply_is_continued_and_not_learned(preview):
    prompt, text = [say("user", "Q"), say("assistant", "It is 2")], turn("user", "Q") + "<|start|>assistant\nIt is 2"
    assert preview({"prompt": prompt}, objective="grpo", reward=lambda completions: []) == [text]
    assert preview({"prompt": prompt, "completion": "4"}) == [f"{text}«4<|end|>»"]


def test_a_reward_gets_the_space_between_the_start_of_a_reply_and_its_rest(with_template, tmp_path):
    model = with_template("{% for m in messages %}{{ m.content }}<|end|>{% endfor %}")
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"▁w{i}": i for i in range(256)}, "▁w0"))
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    backend.add_special_tokens(list(Tokenizer(model).added_tokens))
    backend.save(str(model / "tokenizer.json"))

    def reward(completions, completion_ids):
        rests.extend(zip(completions, completion_ids, strict=True))
        return map(sum, completion_ids)

    rests, rows = [], [{"prompt": [say("user", "w1"), say("assistant", "w2")]}]
    options = {"num_samples": 4, "max_new_tokens": 2, "train": {"max_steps": 1}, "eval": {"max_new_tokens": 0}}
    finetune(model, data=rows, objective="grpo", reward=reward, out_dir=tmp_path / "out", **QUICK, **options)
    assert [f"w2{rest[0]['content']}" for rest, _ in rests] == [backend.decode([2, *ids]) for _, ids in rests] != []


def test_grpo_names_the_columns_that_the_model_does_not_see():
    with pytest.warns(UserWarning, match="only for the reward: 'passage'. If"):
        Rows([{"question": "Which?", "passage": "It is 48.", "answer": "48"}], objective="grpo")


def test_a_template_may_cut_the_start_off_a_message(with_template, assert_generates_from, tmp_path):
    model = with_template(TEMPLATE.replace("m.content", "m.content.split('//')[-1]"))
    prompt = Tokenizer(model).encode(turn("user", "Q") + "<|start|>assistant\n")
    assert_generates_from([prompt], model, write(tmp_path / "a.jsonl", [{"prompt": "A long aside //Q"}]))


@pytest.mark.parametrize("objective", ["sft", "grpo", "generate"])
def test_a_message_that_the_template_drops_is_refused_by_every_command(objective, with_template, cli, tmp_path):
    model = with_template(TEMPLATE.replace("in messages", "in messages if m.content[0] != 'R'"))
    messages = [say("user", "Rest"), say("assistant", "A"), say("user", "Q"), say("assistant", "B")]
    file = write(tmp_path / "a.jsonl", [{"messages": messages}])
    words = "line 1: The chat template leaves out message 1"
    if objective == "generate":
        assert words in cli("generate", model, "--prompts", file)[2]
    else:
        with pytest.raises(LitModelError, match=words):
            training_prompts(model, file, objective)


def test_a_role_of_another_name_must_be_one_that_the_template_names(with_template, cli, tmp_path):
    model = with_template("{% if messages[0].role == 'document' %}Read:{% endif %}" + TEMPLATE)
    rows = [{"messages": [say(role, "It is 48."), say("user", "Which?")]} for role in ("document", "usr")]
    file, words = write(tmp_path / "a.jsonl", rows), "line 2: Message 1 has the role 'usr'"
    assert words in cli("generate", model, "--prompts", file)[2]
    with pytest.raises(LitModelError, match=words):
        training_prompts(model, file, "grpo")


def test_a_single_prompt_keeps_its_system_message_as_a_row_does(with_template, cli):
    model, flags = with_template(IGNORES_SYSTEM), ["--max_new_tokens", 2, "--precision", "32-true", "--json"]
    line = json.loads(cli("generate", model, "--prompt", "Q", "--sys_prompt", "S", *flags)[1])
    assert line["logprobs"] == pytest.approx(load(model).generate("S\n\nQ", max_new_tokens=2).logprobs, abs=2e-5)


def test_a_long_row_is_not_cut_by_default(preview):
    (shown,) = preview({"prompt": "a" * 3000, "completion": "The end."})
    assert shown.endswith("«The end.<|end|>»")


def test_a_run_that_saved_no_limit_resumes_with_its_rows_cut_at_2048(base, cli, tmp_path):
    file, out = write(tmp_path / "a.jsonl", [{"text": "a" * 2100}]), tmp_path / "out"
    finetune(
        base,
        data=file,
        out_dir=out,
        train={"max_steps": 1, "max_seq_length": 2048},
        eval={"max_new_tokens": 0},
        **QUICK,
    )
    # Those are the examples that a release made by default, and this is how it saved its settings.
    state = torch.load(out / "step-000001" / "training_state.pt", weights_only=True)
    state["settings"]["train"]["max_seq_length"] = None
    torch.save(state, out / "step-000001" / "training_state.pt")
    (out / "settings.yaml").write_text(yaml.safe_dump(state["settings"]))

    status, _, shown = cli("finetune_lora", "--config", out / "settings.yaml", "--train.max_steps", 2, "--resume")
    assert status == 0 and "Resuming after step 1" in shown and "1 cut to 2,048 tokens" in shown
    assert yaml.safe_load((out / "settings.yaml").read_text())["train"]["max_seq_length"] == 2048
