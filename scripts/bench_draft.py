"""Time greedy decoding with each kind of draft beside plain decoding, in one run, and check that the text is the same.

    scripts/run python scripts/bench_draft.py --model HuggingFaceTB/SmolLM2-1.7B-Instruct

The time runs from the first token to the last, so it has the draft model's reading of the prompt, and not the model's.
"""

from functools import partial

from bench_common import describe, make_parser, now, report, take_turns

from litmodel import LLM
from litmodel.engine.frontend import frontend_of

PASSAGE = (
    "The lighthouse stood on a rock two miles from the shore. Its keeper rowed to the village every Monday to buy "
    "bread, lamp oil and tobacco, and rowed back before dark. In winter the sea was often too rough, and he lived on "
    "biscuits and salted fish until the wind dropped."
)
PROMPTS = {
    "Editing": [f"Repeat this passage word for word, but write Friday in place of Monday.\n\n{PASSAGE}"],
    "Open chat": ["Explain why the seasons change.", "Give me some advice for a first job interview."],
}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--new_tokens", type=int, default=64)
    args = parser.parse_args()
    llm = LLM.load(args.model, device=args.device, precision=args.precision, weight_dtype="auto", draft=args.draft)
    frontend = frontend_of(llm)
    drafts = {"no draft": None, "ngram": "ngram", args.draft: frontend.draft}
    texts: dict[str, str] = {}
    print(f"{args.model}. {describe(llm.model.device)}")

    def rate(draft: object, prompts: list[str], new_tokens: int) -> float:
        frontend.draft, n_tokens, seconds = draft, 0, 0.0
        for prompt in prompts:
            request = frontend.make_request(prompt, {"max_new_tokens": new_tokens, "temperature": 0})
            times = [now() for _ in frontend.stream(request)]
            n_tokens, seconds = n_tokens + len(times) - 1, seconds + times[-1] - times[0]
            assert texts.setdefault(f"{new_tokens} {prompt}", request.completion.text) == request.completion.text
        return n_tokens / seconds

    warm_ups = {name: partial(rate, draft, PROMPTS["Editing"], 16) for name, draft in drafts.items()}
    for title, prompts in PROMPTS.items():
        runners = {name: partial(rate, draft, prompts, args.new_tokens) for name, draft in drafts.items()}
        report(title, "tok/s", take_turns(runners, args.repeats, warm_ups))
        warm_ups = {}


if __name__ == "__main__":
    main()
