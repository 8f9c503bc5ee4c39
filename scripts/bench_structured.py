"""Time sampling under a JSON schema beside the same sampling with none, in one run, and check every sample.

    scripts/run python scripts/bench_structured.py

The free side is made to write as many tokens in each sample as the constrained one did, so both run the same batches.
The constrained side's time includes compiling the schema for every request.
"""

import json
from functools import partial

import jsonschema
from bench_common import describe, make_parser, now, report, take_turns

from litmodel import LLM, Completion, ModelServer

SHORT_TEXT = {"type": "string", "maxLength": 40}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": SHORT_TEXT,
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "hobbies": {"type": "array", "items": SHORT_TEXT, "maxItems": 3},
        "mood": {"enum": ["happy", "sad", "curious"]},
    },
    "required": ["name", "age", "hobbies", "mood"],
    "additionalProperties": False,
}
PROMPT, TEMPERATURE = "Describe a person as JSON.", 1.5


def alone(llm: LLM, requests: list[dict]) -> list[Completion]:
    return [llm.generate(PROMPT, temperature=TEMPERATURE, **options) for options in requests]


def together(llm: LLM, requests: list[dict]) -> list[Completion]:
    with ModelServer(llm) as server:
        pending = [server.submit(PROMPT, temperature=TEMPERATURE, **options) for options in requests]
    return [request.result() for request in pending]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--samples", type=int, default=100, help="in a batch. A twentieth as many run one at a time")
    args = parser.parse_args()
    llm = LLM.load(args.model, device=args.device, precision=args.precision, weight_dtype="auto")
    print(f"{args.model}, temperature {TEMPERATURE}. {describe(llm.model.device)}")

    def rate(run: partial) -> float:
        started = now()
        return sum(len(out.tokens) for out in run()) / (now() - started)

    for run, count in ((alone, max(1, args.samples // 20)), (together, args.samples)):
        constrained = [{"json_schema": SCHEMA, "seed": seed} for seed in range(count)]
        outs = run(llm, constrained)  # this is also the warm-up
        finished = [out for out in outs if out.finish_reason == "stop"]
        n_valid = sum(jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(out.text)) for out in finished)
        print(f"\n{len(finished)} of {count} samples finished, and {n_valid} of those fit the schema.")
        free = [{"max_new_tokens": len(out.tokens), "ignore_eos": True, "seed": seed} for seed, out in enumerate(outs)]
        sides = {"with the schema": constrained, "free": free}
        runners = {name: partial(rate, partial(run, llm, requests)) for name, requests in sides.items()}
        report(f"{count} samples, {run.__name__}", "tok/s", take_turns(runners, args.repeats, warm_ups={}))


if __name__ == "__main__":
    main()
