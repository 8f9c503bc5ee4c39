"""litmodel chat"""

import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import takewhile
from typing import Any

from jsonargparse import Namespace

from litmodel.api import LLM
from litmodel.cli import options
from litmodel.cli.parser import Parser
from litmodel.devices import explain_out_of_memory
from litmodel.engine.caches import can_rewind, grown
from litmodel.errors import LitModelError
from litmodel.model import KVCache

_HELP = """\
/help           Show this
/clear          Start a new conversation
/tool RESULT    Answer the model's tool call (with --tools)
/exit           Leave. So does Ctrl-D
Ctrl-C          Stop a reply
Alt-Enter       Start a new line. Text that you paste stays one turn
Up, Ctrl-R      Go back through what you have typed, or search it"""


class Conversation:
    """It keeps its KV cache, so that a turn costs its own tokens and not the whole history again."""

    def __init__(self, llm: LLM, sys_prompt: str | None = None) -> None:
        self.llm = llm
        self.messages: list[dict[str, Any]] = [] if sys_prompt is None else [{"role": "system", "content": sys_prompt}]
        self._cache: KVCache | None = None
        self._capacity = 0  # the length that it was made for
        self._cached: list[int] = []  # the tokens whose keys and values are in the cache
        self._pieces: Generator[str, None, None] | None = None

    def say(self, text: str, *, role: str = "user", **options: Any) -> Generator[str, None, None]:
        """Yield the reply to `text`. If it is cut short, the part that was written stays in the conversation."""
        if self._pieces:  # a reply that was left open would write to the same cache
            self._pieces.close()
        messages = [*self.messages, {"role": role, "content": text}]
        if role == "tool" and (call := self._unanswered_call()):
            messages[-1] |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
            if self._unanswered_call(skip=1):  # the model waits for all its results
                self.messages = messages
                return
        # A model with no chat template gets the turns as one running text.
        prompt = messages if self.llm.tokenizer.chat_template else "".join(m["content"] for m in messages)
        frontend = self.llm.frontend
        request = frontend.make_request(prompt, options)
        ids, reply = request.prompt, request.completion

        self._cached = self._still_cached(ids)
        self._grow_cache(len(ids) + request.params.max_new_tokens)
        self._pieces = frontend.stream(request, cache=self._cache, n_cached=len(self._cached))
        with closing(self._pieces) as pieces, self._forgetting_if_broken():
            for piece in pieces:
                if request.params.num_beams == 1:  # beams run in a cache of their own
                    self._cached = ids + reply.tokens[:-1]  # the newest token was chosen, but has not been run
                self.messages = [*messages, reply.message]
                yield piece

    def _still_cached(self, ids: list[int]) -> list[int]:
        """The start of this prompt that need not be run again."""
        config = self.llm.model.config
        if config.rotates_as_long(len(ids)) != config.rotates_as_long(len(self._cached)):
            return []
        # A template may rewrite earlier turns, so compare tokens. The last is always run again, for its logits.
        pairs = takewhile(lambda pair: pair[0] == pair[1], zip(self._cached, ids[:-1], strict=False))
        same = [token for token, _ in pairs]
        return same if same == self._cached or self._can_rewind() else []

    def _can_rewind(self) -> bool:
        """Not a recurrent state, for one. If a window or a budget has dropped what is needed, `prefill` sees to it."""
        return self._cache is None or can_rewind(self._cache)

    @contextmanager
    def _forgetting_if_broken(self) -> Iterator[None]:
        """A step that is broken off leaves such a cache part of the way through a token."""
        try:
            yield
        except (Exception, KeyboardInterrupt):
            if not self._can_rewind():
                self._cached = []
            raise

    def _unanswered_call(self, skip: int = 0) -> dict[str, Any] | None:
        results = list(takewhile(lambda message: message["role"] == "tool", reversed(self.messages)))
        before = self.messages[: len(self.messages) - len(results)]
        calls = before[-1].get("tool_calls", []) if before else []
        return next(iter(calls[len(results) + skip :]), None)

    def _grow_cache(self, length: int) -> None:
        """Grow by doubling: a cache for the whole of a long context can be larger than the model."""
        if length > self._capacity:
            capacity = min(2 * length, self.llm.max_seq_length)
            with explain_out_of_memory():
                longer = self.llm.model.make_kv_cache(1, capacity)
            self._cache, self._capacity = grown(self._cache, longer) if self._cache else longer, capacity


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--sys_prompt", type=str, help="A system message to open the conversation with.")
    options.add_chat(parser)
    options.add_loading(parser, many_adapters=False)
    options.add_sampling(parser, beams=False)


def run(args: Namespace) -> None:
    sampling = options.sampling(args) | options.chat(args)
    llm = options.load(args)
    if not llm.tokenizer.chat_template:
        print("note: This model has no chat template, so it will continue your text, not answer it.", file=sys.stderr)
    print("/help lists the commands. /exit or Ctrl-D leaves.", file=sys.stderr)
    if args.tools:
        print("When the model calls a tool, give it the result with /tool RESULT.", file=sys.stderr)
    conversation = Conversation(llm, args.sys_prompt)
    read_line = _line_editor() if sys.stdin.isatty() and sys.stdout.isatty() else None
    while (text := _read_turn(read_line)) not in (None, "/exit"):
        if text == "/help":
            print(_HELP, file=sys.stderr)
        elif text == "/clear":
            conversation = Conversation(llm, args.sys_prompt)
        elif args.tools and text.startswith("/tool "):
            _reply(conversation, text.removeprefix("/tool "), sampling | {"role": "tool", "tool_choice": None})
        elif text:
            _reply(conversation, text, sampling)


def _line_editor() -> Callable[[], str]:
    """Its history lasts for this chat, and is not written to disk."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    return PromptSession[str]("\n> ", key_bindings=keys).prompt


def _read_turn(read_line: Callable[[], str] | None) -> str | None:
    """With no editor, as from a pipe, each line is a turn."""
    try:
        return (read_line or input)().strip()
    except EOFError:
        return None
    except KeyboardInterrupt:  # one meant for a reply that had just ended must not cost the conversation
        if read_line is None:
            raise
        print("/exit or Ctrl-D leaves.", file=sys.stderr)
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
