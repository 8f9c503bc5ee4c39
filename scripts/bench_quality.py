"""Measure what each way of rounding costs: its KL from the whole model in fp32, beside llama.cpp's formats.

    scripts/run python scripts/bench_quality.py [--text FILE]

The text is by default Python's language reference, which comes with Python. It is read in rows of 256 tokens. Ours is
loaded as `litmodel generate` loads it, and rounds its activations as that does. llama.cpp's weights come from its own
`llama-quantize`, and are run here in fp32. That leaves out its rounding of activations, and so favours it a little.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import peer_llama_cpp
import torch
from bench_common import Skipped, describe, make_parser
from bench_models import load_ours
from torch import Tensor

from litmodel import GPT, LLM

ROW = 256


def bits_a_weight(model: GPT) -> float:
    """Of the blocks' matrices."""
    layers = [layer for layer in model.blocks.modules() if hasattr(layer, "quantized")]
    stored = [[layer.weight] if layer.quantized is None else layer.quantized.buffers() for layer in layers]
    n_bytes = sum(tensor.nbytes for tensors in stored for tensor in tensors)
    return 8 * n_bytes / sum(layer.in_features * layer.out_features for layer in layers)


def variants(args: argparse.Namespace, whole: GPT) -> Iterator[tuple[str, GPT, float]]:
    """One at a time, each with its bits a weight. The last ones overwrite `whole`."""
    for mode in [None, *args.quantize]:
        model = load_ours(args, quantize=mode)
        yield f"litmodel, {mode or '16 bits'}", model, bits_a_weight(model)
    try:
        for kind, bits in peer_llama_cpp.with_its_weights(whole, ["Q8_0", "Q4_0"]):
            yield f"llama.cpp, {kind}", whole, bits
    except Skipped as reason:
        print(f"Skipped llama.cpp: {reason}")


@torch.inference_mode()
def logprobs(model: GPT, row: Tensor) -> Tensor:
    return model(row[None].to(model.device))[0].float().log_softmax(dim=-1)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--text", type=Path, help="a plain text file")
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--quantize", nargs="*", default=["int8", "int4", "int4-rtn"])
    args = parser.parse_args()

    whole = LLM.load(args.model, device=args.device, precision="32-true", weight_dtype="auto")
    text = args.text.read_text() if args.text else "\n".join(topics[name][:3000] for name in sorted(topics))
    ids = torch.tensor(whole.tokenizer.encode(text))
    rows = ids[: min(args.rows, len(ids) // ROW) * ROW].view(-1, ROW)
    exact = [logprobs(whole.model, row) for row in rows]

    def perplexity(found: list[Tensor]) -> float:
        pairs = zip(found, rows, strict=True)
        return torch.cat([each[:-1].cpu().gather(1, row[1:, None]) for each, row in pairs]).mean().neg().exp().item()

    print(f"{args.model}, {rows.numel():,} tokens, perplexity {perplexity(exact):.2f}. {describe(whole.model.device)}")
    print("\n| | Bits a weight in the blocks | KL, nats | Rise in perplexity |\n| --- | --- | --- | --- |")
    for name, model, bits in variants(args, whole.model):
        found = [logprobs(model, row) for row in rows]
        kl = torch.cat([(p.exp() * (p - q)).sum(dim=-1) for p, q in zip(exact, found, strict=True)]).mean()
        print(f"| {name} | {bits:.2f} | {kl:.2g} | {perplexity(found) / perplexity(exact) - 1:.1%} |", flush=True)


if __name__ == "__main__":
    main()
