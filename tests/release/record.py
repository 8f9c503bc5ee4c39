"""Pin a release: write its public surface, a tiny file in each stored format, and what those files give.

Run this only on a released commit, from the top folder of that commit's files:

    PYTHONPATH=.:tests python -m release.record
    PYTHONPATH=.:CHECKOUT/tests python -m release.record COMMIT     for an earlier one, unpacked by `git archive`

It writes a new folder beside this file, named after the commit, and the tests then hold all later code to it. Never
record a folder again to make a test pass: users still have what that release wrote.

    surface.json           the names that its README and tutorials show, with arguments, flags and routes
    files/                 a base model, data, and what the commands wrote from them
    recorded.json          the runs in files/, with their losses
    recorded.safetensors   the logits of each model in files/, and the results of program.py
"""

import json
import re
import shutil
import string
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import tokenizers
import torch
import transformers
from release import stored, surface
from release.program import PROGRAMS
from safetensors.torch import save_file
from tiny import randomise

import litmodel

# The server cannot list its routes, so these are from tutorials/serving.md. The adapter is added before it is used.
ROUTES = [
    "GET /health",
    "GET /v1/models",
    "POST /v1/chat/completions",
    "POST /v1/completions",
    "POST /v1/adapters",
    "GET /v1/models/{name}",
    "DELETE /v1/adapters/{name}",
]
WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog"]
TRAINING = "--device cpu --train.max_steps 4 --train.save_interval 2 --train.global_batch_size 2 --train.lr 0.01"
FINETUNING = "{0}/base --data {0}/rows.jsonl"
NO_FAMILY = "--shape.n_layer 1 --shape.n_embd 12 --shape.n_head 2 --shape.block_size 40 --shape.intermediate_size 20"
RUNS = {
    "lora": f"finetune_lora {FINETUNING} --lora_r 2 --lora_key false",
    "qlora": f"finetune_lora {FINETUNING} --lora_r 2 --lora_mlp false --quantize int4",
    "adapter": f"finetune_adapter {FINETUNING} --adapter_prompt_length 3 --adapter_start_layer 1",
    "adapter_v2": f"finetune_adapter_v2 {FINETUNING} --adapter_prompt_length 3",
    "full": f"finetune_full {FINETUNING}",
    "dpo": "finetune_lora {0}/base --data {0}/pairs.jsonl --objective dpo --lora_r 2 --lora_mlp false",
    "pretrain": "pretrain --tokenizer {0}/base --data {0}/text.txt --cache_dir {0}/tokens --train.max_seq_length 16 "
    f"{NO_FAMILY} --shape.norm layer --shape.post_norms true --shape.qk_norm all --shape.sliding_window 5",
}
RESUMED = ("lora", "qlora", "dpo", "pretrain")
# The documents have these words, but show no program that uses them.
NOT_FOR_PROGRAMS = {"GPT": {"activation"}, "Batch": {"kernels", "triton"}, "Attention": {"extend_cache"}}


def write_inputs(files):
    """A Llama in bf16 with a token for each letter, and something to learn."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 40}
    sizes |= {"vocab_size": 30, "num_hidden_layers": 2, "max_position_embeddings": 48}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, bos_token_id=None, eos_token_id=29))
    randomise(model).bfloat16().save_pretrained(base := files / "base")

    vocabulary = {char: i for i, char in enumerate(string.ascii_lowercase + " .:")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(base / "tokenizer.json"), pretty=False)
    template = "{% for m in messages %}{{ m.content }}{{ ':' if m.role == 'user' else eos_token }}{% endfor %}"
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>", "chat_template": template}
    (base / "tokenizer_config.json").write_text(json.dumps(settings))

    (files / "rows.jsonl").write_text("".join(json.dumps({"prompt": w, "completion": w[::-1]}) + "\n" for w in WORDS))
    pairs = [{"prompt": w, "chosen": w[::-1], "rejected": w + w} for w in WORDS]
    (files / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    (files / "text.txt").write_text(f"{' '.join(WORDS)}. " * 5)


def train(files, name):
    """Keep the result of an unbroken run and, for those that the tests resume, the checkpoint from halfway."""
    words, out = [word.format(files) for word in f"{RUNS[name]} {TRAINING}".split()], files / name
    surface.succeed(*words, "--out_dir", out, "--eval.max_new_tokens", 0)
    about = {"command": words[0], "quantize": words[words.index("--quantize") + 1] if "--quantize" in words else None}
    about |= stored.history(out) if name in RESUMED else {}
    for folder in ("logs", "step-000004", *([] if name in RESUMED else ["step-000002"])):
        shutil.rmtree(out / folder)
    return about


def only_shown(classes):
    """Without the attributes and methods that no code in the README or the tutorials names."""
    root = Path(litmodel.__file__).parent.parent
    text = "".join(file.read_text() for file in (root / "README.md", *root.glob("tutorials/*.md")))
    words = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`.*?`", text, re.DOTALL))))
    kept = {}
    for name, members in classes.items():
        shown = words - NOT_FOR_PROGRAMS.get(name.rpartition(".")[2], set())
        shown |= {each for each in (*members["methods"], *members["attributes"]) if each.startswith("__")}
        kept[name] = {
            "methods": {method: spelled for method, spelled in members["methods"].items() if method in shown},
            "attributes": [each for each in members["attributes"] if each in shown],
        }
    return kept


def to_json(value, indent=""):
    """Indented, but with as many plain values on a line as fit."""
    inner, is_dict = indent + " ", isinstance(value, dict)
    if not isinstance(value, dict | list) or len(indent + json.dumps(value)) < 96:
        return json.dumps(value)
    pairs = [(f"{json.dumps(key)}: ", each) for key, each in value.items()] if is_dict else [("", v) for v in value]
    lines = []
    for key, each in pairs:
        text = key + to_json(each, inner)
        if lines and not isinstance(each, dict | list) and len(lines[-1] + text) < 116:
            lines[-1] += f", {text}"
        else:
            lines.append(inner + text)
    return "[{"[is_dict] + "\n" + ",\n".join(lines) + f"\n{indent}" + "]}"[is_dict]


def record(target, files):
    write_inputs(files)
    runs = {name: train(files, name) for name in RUNS}
    assert stored.read(files / "pretrain/final/config.json")["model_type"] == "litmodel"
    for lock in files.rglob("*.lock"):
        lock.unlink()
    (entry,) = (files / "tokens").iterdir()
    assert entry.name == stored.cache_entry_name(files / "text.txt", files / "pretrain/final")

    tensors = {
        f"logits/{name}/{folder.name}": stored.logits(stored.load(folder, about["quantize"]))
        for name, about in runs.items()
        for folder in (files / name).glob("*/")
    }
    for name, program in PROGRAMS.items():
        tensors |= {f"{name}/{key}": each.detach().contiguous() for key, each in program(files / "base").items()}

    assert set(surface.statuses(ROUTES, files / "base", files / "lora/final").values()) == {200}
    classes = only_shown(surface.classes(files / "base"))
    assert {f"litmodel.{name}" for name in litmodel.__all__} <= classes.keys(), "Add the new names to surface.classes."
    commands = {name: surface.command(name) for name in surface.command_names()}
    public = {"__all__": litmodel.__all__, "classes": classes, "commands": commands, "routes": ROUTES}

    stored.relocate(files, files.as_posix(), stored.PLACEHOLDER)
    for file in files.rglob("*"):
        assert file.is_dir() or files.name.encode() not in file.read_bytes(), f"{file} still holds a real path."
    shutil.copytree(files, target / "files")
    save_file(tensors, target / "recorded.safetensors")
    (target / "recorded.json").write_text(to_json(runs) + "\n")
    (target / "surface.json").write_text(to_json(public) + "\n")


def git(*words):
    return subprocess.check_output(["git", *words], cwd=Path(litmodel.__file__).parent, text=True).strip()


def current_commit():
    assert not git("status", "--porcelain", "."), "litmodel differs from the commit."
    return git("rev-parse", "--short=7", "HEAD")


if __name__ == "__main__":
    target = Path(__file__).parent / (sys.argv[1] if sys.argv[1:] else current_commit())
    assert not target.exists(), f"{target.name} is recorded already."
    with TemporaryDirectory() as temporary:
        record(target, Path(temporary).resolve())
