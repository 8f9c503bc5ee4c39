"""The engine's reply to a row, and the text in it that is compared with the gold one."""

import json
from collections.abc import Callable
from functools import partial

from litmodel.data.examples import PromptRow
from litmodel.engine.frontend import Frontend
from litmodel.engine.request import Completion, RequestState
from litmodel.sampling import SamplingParams
from litmodel.tokenizer import Tokenizer
from litmodel.tokenizer.conversation import Message
from litmodel.tokenizer.reply import ReplyFormat, ReplyParser


def greedy_replies(
    frontend: Frontend, rows: list[PromptRow], max_new_tokens: int, batch_size: int, on_reply: Callable[[], None]
) -> list[Completion]:
    """A prompt that fills the context gets an empty reply, which counts as cut short."""
    tokenizer, requests = frontend.processor().require_tokenizer(), {}
    for index, row in enumerate(rows):
        frontend.processor().check_ids(row.ids)
        if (room := frontend.max_seq_length - len(row.ids)) > 0:
            params = SamplingParams(max_new_tokens=min(max_new_tokens, room), temperature=0)
            (requests[index],) = requests_for(row, [params], tokenizer)
    for finished in frontend.run_batch(list(requests.values()), batch_size):
        if finished.error:
            raise finished.error
        on_reply()
    return [requests[i].completion if i in requests else Completion(finish_reason="length") for i in range(len(rows))]


def requests_for(row: PromptRow, samples: list[SamplingParams], tokenizer: Tokenizer) -> list[RequestState]:
    chat = tokenizer.chat_format
    # Text that continues other text is decoded after its end, or some tokenizers would drop the leading space.
    context = row.ids[-4:] if row.continues or not chat.closing_text else []
    reply = _reply_format(tokenizer, row)
    request = partial(RequestState, row.ids, text_context=context, reply_format=reply)
    return [request(params, tokenizer, chat.stop_ids) for params in samples]


def _reply_format(tokenizer: Tokenizer, row: PromptRow) -> ReplyFormat:
    """What to look for in a reply: its reasoning and its tool calls, where special tokens mark them.

    A special token has no text, so a reward would see such parts run together. Other markers stay in the content.
    """
    special = {token: name for name, token in tokenizer.added_tokens.items() if not tokenizer.token_bytes(token)}
    names, chat = tuple(special.values()), tokenizer.chat_format
    calls = chat.call_format if chat.call_format and set(names) & set(chat.call_format.markers) else None
    tools = {tool["function"]["name"]: tool["function"] for tool in row.tools or ()}
    if chat.think_markers is None or not chat.think_markers[0].startswith(names):
        return ReplyFormat(calls=calls, tools=tools)
    last = next((special[token] for token in reversed(row.ids) if token in special), None)
    is_open = last is not None and chat.think_markers[0].startswith(last)
    is_answering = last == "<|message|>"  # in harmony, the prompt has begun the final message
    return ReplyFormat(
        chat.think_markers, starts_thinking=is_open, may_think=not is_answering, calls=calls, tools=tools
    )


def answer_in(message: Message, tokenizer: Tokenizer | None = None, tools: list[Message] | None = None) -> str:
    """What a reply says after its reasoning, and then its tool calls as JSON.

    With a tokenizer, calls that are still in the content are found there.
    """
    content, calls = message["content"].rpartition("</think>")[2], message.get("tool_calls", [])
    if content.lstrip().startswith("<think>"):  # it never got to its answer
        content = ""
    if tokenizer and tools and not calls:
        by_name = {tool["function"]["name"]: tool["function"] for tool in tools}
        parts = ReplyParser(ReplyFormat(calls=tokenizer.chat_format.call_format, tools=by_name)).push(
            content, is_last=True
        )
        content, calls = parts.get("content", ""), parts.get("tool_calls", [])
    functions = [{key: call["function"][key] for key in ("name", "arguments")} for call in calls]
    as_json = json.dumps(functions, ensure_ascii=False, sort_keys=True, default=str) if calls else ""
    return f"{content.strip()}\n{as_json}".strip()
