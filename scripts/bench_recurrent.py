"""Time a model with Gated DeltaNet layers for one prompt, taking turns with `transformers` in one run.

    scripts/run python scripts/bench_recurrent.py

The model is Qwen3.5's architecture at 0.75B parameters, with random weights and no need of a network. Three layers in
four are Gated DeltaNet. `transformers` saves it in bf16, and both sides load that folder and compute in one precision.
Their logits are compared first. Ours keeps the stored weights on a CPU, as `litmodel generate` does, and is also timed
with them widened, as `transformers` has them. Prefill and decode are timed as in bench_generate.py.
On a GPU, `transformers` uses the kernels of flash-linear-attention only if that is installed.
"""

import argparse
from functools import partial
from tempfile import TemporaryDirectory

import peer_transformers
import torch
import transformers
from bench_common import describe, report, take_turns
from bench_generate import as_rates, run_ours

from litmodel.checkpoint.load import Checkpoint
from litmodel.devices import pick_device, pick_dtype

SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}


def save_random_model(folder: str, n_layer: int, vocab_size: int) -> None:
    torch.manual_seed(0)
    config = transformers.Qwen3_5TextConfig(num_hidden_layers=n_layer, vocab_size=vocab_size, **SHAPE)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device")
    parser.add_argument("--precision")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--contexts", type=int, nargs="+", default=[32, 1000], help="prompt lengths")
    parser.add_argument("--new_tokens", type=int, default=32)
    parser.add_argument("--n_layer", type=int, default=24)
    parser.add_argument("--vocab_size", type=int, default=248320)
    args = parser.parse_args()
    device = pick_device(args.device)
    dtype = pick_dtype(args.precision, device)

    with TemporaryDirectory() as folder, torch.no_grad():
        save_random_model(folder, args.n_layer, args.vocab_size)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
        keeps_stored = device.type == "cpu" and dtype == torch.float32
        ours = {"litmodel": Checkpoint.open(folder).load(device, dtype, as_stored=keeps_stored)}
        if keeps_stored:
            ours["litmodel, fp32 weights"] = Checkpoint.open(folder).load(device, dtype)
        print(f"{theirs.num_parameters() / 1e9:.2f}B parameters, {dtype}. {describe(device)}", flush=True)

        idx = torch.randint(args.vocab_size, (1, 70), device=device)
        expected = theirs(idx).logits
        for name, model in ours.items():
            error = (model(idx) - expected).abs().max() / expected.abs().max()
            print(f"The logits of {name} differ from those of transformers by {error:.1e} of the largest.", flush=True)

        sides = {name: as_rates(partial(run_ours, model)) for name, model in ours.items()}
        sides["transformers"] = as_rates(partial(peer_transformers.eager, theirs))
        for context in args.contexts:
            prompt = torch.randint(args.vocab_size, (context,)).tolist()
            runners = {name: partial(side, prompt, args.new_tokens) for name, side in sides.items()}
            short = {name: partial(side, prompt[:32], 4) for name, side in sides.items()}
            results = take_turns(runners, args.repeats, warm_ups=short if device.type == "cpu" else None)
            prefill, decode = ({name: [pair[i] for pair in pairs] for name, pairs in results.items()} for i in (0, 1))
            report(f"Prefill of {context} tokens", "tok/s", prefill)
            report(f"Decode of {args.new_tokens} tokens after {context}", "tok/s", decode)


if __name__ == "__main__":
    main()
