"""litmodel generate"""

import json
import sys
import time
import warnings

from jsonargparse import Namespace

from litmodel.cli import options
from litmodel.cli.parser import Parser
from litmodel.devices import peak_memory
from litmodel.engine.frontend import Frontend
from litmodel.engine.request import RequestState
from litmodel.errors import LitModelError
from litmodel.ops.compiling import seconds_compiling

_EXAMPLE = "Why is the sky blue? Answer briefly."


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--prompt", type=str, help="The prompt. By default stdin, or an example if that is empty.")
    parser.add_argument("--sys_prompt", type=str, help="A system message to put before the prompt.")
    parser.add_argument("--raw", type=bool, default=False, help="Continue the text as it is, with no chat template.")
    parser.add_argument("--num_samples", type=int, default=1, help="How many completions. Seeds count up from --seed.")
    parser.add_argument("--json", type=bool, default=False, help="Print each completion as a line of JSON.")
    parser.add_argument("--prompts", type=str, help="A text file of prompts, or rows of them. Prints JSON Lines.")
    parser.add_argument("--out", type=str, help="A new file for those lines, which is written as they come.")
    parser.add_argument("--resume", type=bool, default=False, help="Go on from the last whole line in --out.")
    parser.add_argument("--encoding", type=str, help="That file's encoding, such as cp1252, if it is not Unicode.")
    about = """Your names for that file's columns, such as '{"prompt": "Q"}'."""
    parser.add_argument("--columns", type=dict[str, str], help=about)
    parser.add_argument("--max_batch_size", type=int, default=64, help="How many of those run at once.")
    parser.add_argument("--adapter_name", type=str, help="Which of --adapters to use.")
    parser.add_argument("--reply_start", type=str, help="Text that the reply starts with. The model goes on from it.")
    options.add_chat(parser)
    options.add_loading(parser)
    options.add_sampling(parser)


def run(args: Namespace) -> None:
    sampling = options.sampling(args) | options.chat(args)
    if args.num_samples < 1:
        raise LitModelError(f"num_samples must be 1 or more, not {args.num_samples}.")
    for name in ("sys_prompt", "reply_start", "tools", "chat_template_kwargs", "chat_template"):
        if args.raw and args[name] is not None:
            raise LitModelError(f"--{name} needs the chat template, which --raw turns off. Give only one of them.")
    if args.reply_start is not None:
        sampling["continue_final_message"] = True
    if args.resume and args.out is None:
        raise LitModelError("--resume goes on with the file that --out names. Give that too.")
    if args.prompts is not None:
        if args.prompt is not None:
            raise LitModelError("Give --prompt or --prompts, not both.")
        from litmodel.cli import prompts  # here, as a single prompt should not wait for the reader of rows

        prompts.run(args, sampling)
        return
    for name in ("columns", "encoding", "out"):
        if args[name] is not None:
            raise LitModelError(f"--{name} is for the file that --prompts names. Give that too, or leave it out.")

    prompt = options.framed(_read_stdin() if args.prompt is None else args.prompt, args.sys_prompt, args.reply_start)
    llm = options.load(args)
    frontend = llm.frontend  # what `llm.generate` uses too; it also gives the time of each token
    requests = frontend.make_requests(prompt, sampling, args.num_samples, raw=args.raw, adapter_name=args.adapter_name)
    if args.num_samples > 1 and requests[0].params.temperature == 0:
        warnings.warn("Decoding is greedy, so the samples will be alike. Set --temperature above 0.", stacklevel=1)
    for request in requests:
        _print_completion(frontend, request, args.json)


def _read_stdin() -> str:
    try:
        text = "" if sys.stdin is None or sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise LitModelError(f"The prompt on stdin is not UTF-8 text: {error}.") from error
    if not text:
        print(f"Prompt: {_EXAMPLE}", file=sys.stderr)
    return text.replace("\r\n", "\n").removesuffix("\n") or _EXAMPLE  # the last newline is `echo`'s, not the prompt's


def _clock() -> float:
    """Seconds, less those spent compiling kernels, which only a first run has."""
    return time.perf_counter() - seconds_compiling()


def _print_completion(frontend: Frontend, request: RequestState, as_json: bool) -> None:
    times = [_clock()]
    for piece in frontend.stream(request):
        times.append(_clock())
        if not as_json:
            print(piece, end="", flush=True)
    out = request.completion
    print(json.dumps(options.as_json(out), ensure_ascii=False) if as_json else "", flush=True)

    figures = [f"{len(request.prompt)} prompt + {len(out.tokens)} new tokens"]
    figures.append(f"time to first token {times[1] - times[0]:.2f} s")
    if request.params.num_beams > 1:  # its tokens all come at the end
        figures.append(f"{len(out.tokens) / (times[-1] - times[0]):.1f} tok/s")
    elif len(out.tokens) > 1:
        figures.append(f"{(len(out.tokens) - 1) / (times[-1] - times[1]):.1f} tok/s")
    if (draft := request.draft) and draft.n_guessed:
        figures.append(f"{draft.n_accepted / draft.n_guessed:.0%} of {draft.n_guessed} guesses accepted")
    elif draft:
        figures.append("no guesses made")
    figures.append(f"peak memory {peak_memory(frontend.model.device) / 1e9:.2f} GB")
    if out.finish_reason == "length":
        full = len(request.prompt) + len(out.tokens) == frontend.max_seq_length
        figures.append("cut off by the end of the context" if full else "cut off by --max_new_tokens")
    print(" | ".join(figures), file=sys.stderr)
