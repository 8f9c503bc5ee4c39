"""Time a mixture of experts' prefill and decode on a CPU, taking turns with `transformers` in one run.

    scripts/run python scripts/bench_experts.py                   two of Qwen3-30B-A3B's 48 layers: 11 GB of memory
    scripts/run python scripts/bench_experts.py --shape tiny

`transformers` makes a model with random weights and saves it in bf16, and every side loads that folder. The vocabulary
is small, or with so few layers the head would take most of the time. Ours is loaded as `litmodel generate` loads it: it
keeps the weights in bf16, and its precision is 32-mixed. `transformers` runs in both types, each with its loop over the
experts (eager) and with its grouped matmul. The times are taken as in bench_generate.py.
"""

import argparse
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import peer_transformers
import torch
import transformers
from bench_common import describe, report, take_turns
from bench_generate import as_rates, run_ours

from litmodel import LLM

SIZES = "hidden_size", "num_attention_heads", "head_dim", "num_experts", "num_experts_per_tok", "moe_intermediate_size"
SHAPES = {"qwen3-30b-a3b": (2048, 32, 128, 128, 8, 768), "tiny": (64, 4, 16, 8, 2, 32)}
VOCAB_SIZE = 4096


def save_random_model(folder: str, shape: str, n_layer: int) -> None:
    sizes = dict(zip(SIZES, SHAPES[shape], strict=True)) | {"num_hidden_layers": n_layer, "vocab_size": VOCAB_SIZE}
    config = transformers.Qwen3MoeConfig(**sizes, num_key_value_heads=4, norm_topk_prob=True)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def run_theirs(model: Any, implementation: str, prompt: list[int], new_tokens: int) -> list[float]:
    model.set_experts_implementation(implementation)
    return peer_transformers.eager(model, prompt, new_tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-30b-a3b")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--quantize", nargs="*", choices=["int8", "int4-rtn"], default=[], help="ours in these too")
    parser.add_argument("--contexts", type=int, nargs="+", default=[32, 512], help="prompt lengths")
    parser.add_argument("--new_tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    with TemporaryDirectory() as folder:
        save_random_model(folder, args.shape, args.layers)
        load_ours = partial(LLM.load, folder, device="cpu", weight_dtype="auto")
        load_theirs = partial(transformers.AutoModelForCausalLM.from_pretrained, folder)
        ours = {"litmodel": load_ours().model}
        ours |= {f"litmodel, {mode}": load_ours(quantize=mode).model for mode in args.quantize}
        theirs = {"fp32": load_theirs(dtype=torch.float32), "bf16": load_theirs(dtype=torch.bfloat16)}

        with torch.inference_mode():  # the sides must be doing the same work
            idx = torch.randint(VOCAB_SIZE, (1, 8))
            ours["litmodel"].round_inputs = False
            torch.testing.assert_close(ours["litmodel"](idx), theirs["fp32"](idx).logits, atol=1e-3, rtol=1e-3)
            ours["litmodel"].round_inputs = True
        print(f"{args.shape}, {args.layers} layers. {describe(torch.device('cpu'))}", flush=True)

        sides = {name: as_rates(partial(run_ours, model)) for name, model in ours.items()}
        for dtype, model in theirs.items():
            for implementation in ("eager", "grouped_mm"):
                sides[f"transformers, {dtype}, {implementation}"] = as_rates(partial(run_theirs, model, implementation))
        for context in args.contexts:
            prompt = torch.randint(VOCAB_SIZE, (context,)).tolist()
            runners = {name: partial(side, prompt, args.new_tokens) for name, side in sides.items()}
            results = take_turns(runners, args.repeats)
            prefill, decode = ({name: [pair[i] for pair in pairs] for name, pairs in results.items()} for i in (0, 1))
            report(f"Prefill of {context} tokens", "tok/s", prefill)
            report(f"Decode of {args.new_tokens} tokens after {context}", "tok/s", decode)


if __name__ == "__main__":
    main()
