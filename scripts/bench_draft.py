"""Time greedy decoding with each kind of draft beside plain decoding, in one run, and check that the text is the same.

    scripts/run python scripts/bench_draft.py --model HuggingFaceTB/SmolLM2-1.7B-Instruct

The time runs from the first token to the last, so it has the draft model's reading of the prompt, and not the model's.
The sides write the same reply together, taking turns every few tokens, so that noise falls on all of them alike.
"""

from collections import Counter
from copy import copy
from itertools import islice

from bench_common import describe, make_parser, now, report

from litmodel import LLM
from litmodel.engine.frontend import Frontend

PASSAGE = (
    "The lighthouse stood on a rock two miles from the shore. Its keeper rowed to the village every Monday to buy "
    "bread, lamp oil and tobacco, and rowed back before dark. In winter the sea was often too rough, and he lived on "
    "biscuits and salted fish until the wind dropped."
)
PROMPTS = {
    "Editing": [f"Repeat this passage word for word, but write Friday in place of Monday.\n\n{PASSAGE}"],
    "Open chat": ["Explain why the seasons change.", "Give me some advice for a first job interview."],
}
TURN = 8  # tokens


def race(sides: dict[str, Frontend], prompts: list[str], new_tokens: int) -> dict[str, Counter[str]]:
    """For each side: its tokens and microseconds, and what became of its guesses."""
    totals = {name: Counter[str]() for name in sides}
    for prompt in prompts:
        options = {"max_new_tokens": new_tokens, "temperature": 0}
        requests = {name: side.make_request(prompt, options) for name, side in sides.items()}
        streams = {name: sides[name].stream(request) for name, request in requests.items()}
        for stream in streams.values():
            next(stream)
        order = list(sides)
        while not all(request.done for request in requests.values()):
            for name in order:
                started = now()
                totals[name]["tokens"] += len(list(islice(streams[name], TURN)))
                totals[name]["microseconds"] += round(1e6 * (now() - started))
            order = order[1:] + order[:1]  # nobody always follows the same side
        assert len({request.completion.text for request in requests.values()}) == 1
        for name, request in requests.items():
            streams[name].close()
            if draft := request.draft:
                totals[name].update(steps=draft.n_steps, guessed=draft.n_guessed, right=draft.n_accepted)
    return totals


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--new_tokens", type=int, default=64)
    args = parser.parse_args()
    llm = LLM.load(args.model, device=args.device, precision=args.precision, weight_dtype="auto", draft=args.draft)
    print(f"{args.model}. {describe(llm.model.device)}")

    sides = {}
    for name, draft in {"no draft": None, "ngram": "ngram", args.draft: llm.frontend.draft}.items():
        sides[name] = side = copy(llm.frontend)
        side.model, side.draft = copy(llm.model), draft  # the same weights, with a cache and a recording of its own

    race(sides, PROMPTS["Editing"], args.new_tokens)  # the warm-up
    for title, prompts in PROMPTS.items():
        rounds = [race(sides, prompts, args.new_tokens) for _ in range(args.repeats)]
        rates = {name: [1e6 * each[name]["tokens"] / each[name]["microseconds"] for each in rounds] for name in sides}
        report(title, "tok/s", rates)
        for name in list(sides)[1:]:
            counts = "{tokens} tokens. {steps} steps checked {guessed} guesses, and {right} were right."
            print(f"\n{name}: {counts.format_map(rounds[0][name])}")


if __name__ == "__main__":
    main()
