"""litmodel chat"""

import sys
from contextlib import closing, suppress
from typing import Any

from jsonargparse import Namespace

from litmodel.chat import Conversation
from litmodel.cli import options
from litmodel.cli.parser import Parser
from litmodel.errors import LitModelError


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--sys_prompt", type=str, help="A system message to open the conversation with.")
    options.add_loading(parser, many_adapters=False)
    options.add_sampling(parser, beams=False)


def run(args: Namespace) -> None:
    sampling = options.sampling(args)
    llm = options.load(args)
    if not llm.tokenizer.chat_template:
        print("note: This model has no chat template, so it will continue your text, not answer it.", file=sys.stderr)
    print("Ctrl-C stops a reply. /clear starts over. /exit or Ctrl-D leaves.", file=sys.stderr)
    conversation = Conversation(llm, args.sys_prompt)
    while (text := _read_turn()) not in (None, "/exit"):
        if text == "/clear":
            conversation = Conversation(llm, args.sys_prompt)
        elif text:
            _reply(conversation, text, sampling)


def _read_turn() -> str | None:
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (importing it gives input() line editing and history)
    try:
        return input("\n> " if interactive else "").strip()
    except EOFError:
        return None
    except KeyboardInterrupt:  # one meant for a reply that had just ended must not cost the conversation
        if not interactive:
            raise
        print("\n/exit or Ctrl-D leaves.", file=sys.stderr)
        return ""


def _reply(conversation: Conversation, text: str, sampling: dict[str, Any]) -> None:
    try:
        with suppress(KeyboardInterrupt), closing(conversation.say(text, **sampling)) as pieces:
            for piece in pieces:
                print(piece, end="", flush=True)
        print(flush=True)
    except LitModelError as error:
        if not sys.stdin.isatty():  # nobody is there to try again
            raise
        print(f"error: {error} (/clear starts over.)", file=sys.stderr)
