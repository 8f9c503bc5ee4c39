"""What a row means: a prompt, and what the objective wants after it.

`_prompt` is the only place that builds a prompt. So finetuning, DPO, GRPO, `evaluate` and `generate --prompts` all get
the same one from a row, whichever columns it is kept in.
"""

import json
import warnings
from typing import Any, NamedTuple

from litmodel.data.columns import NO, YES, is_empty
from litmodel.data.messages import (
    ROLES,
    BadValue,
    holds_messages,
    parsed,
    read_history,
    read_messages,
    read_reply,
    read_text,
)
from litmodel.data.records import Record, is_blank, plain_name
from litmodel.errors import BadOption, LitModelError
from litmodel.tokenizer.conversation import REASONING_KEYS, Conversation, Message

# On a reply, this field holds the start of its content, if the prompt gives that. It is not learned.
REPLY_START = "reply_start"


class Preference(NamedTuple):
    """For DPO: the same prompt with each of two replies."""

    chosen: str | Conversation
    rejected: str | Conversation


class Question(NamedTuple):
    """For GRPO, for generating and for scoring: a prompt with no reply."""

    conversation: Conversation | None  # None if the prompt is token ids
    continues: bool  # the last message is the start of the reply
    prompt: Any  # text if the row has text, and otherwise messages or token ids
    record: Record
    answered: Conversation | None = None  # for scoring: the prompt, and then the row's own reply if it has one
    earlier: "Question | None" = None  # if it has none: the conversation up to its last reply that is learned

    @property
    def gold(self) -> Message | None:
        """The reply that is wanted. If the prompt has the start of it, so has this."""
        if self.answered is None or self.conversation is None:
            return None
        return self.answered.messages[len(self.conversation.messages) - self.continues]

    @property
    def columns(self) -> dict[str, Any]:
        """For the reward function: all but the prompt, under their own names and in lower case."""
        own = dict(zip(self.record.names, self.record.values, strict=True))
        both = {plain_name(name): value for name, value in own.items()} | own
        return {name: value for name, value in both.items() if name != "prompt"}


Row = str | Conversation | Preference | Question  # in a conversation, a reply with "weight": 0 is only context


def read_row(record: Record, found: dict[str, int], objective: str) -> Row:
    """`found` has the index of each part among the record's values."""
    row = _Parts({part: record.values[index] for part, index in found.items()}, objective)
    try:
        if objective == "sft" or "text" in found:
            return _demonstration(row)
        if objective == "score":
            return _to_score(row, record)
        return _preference(row) if objective == "dpo" else _question(row, record)
    except BadValue as error:
        part, cause = error.args
        index = found[part if part in found else "chosen"]
        raise LitModelError(f"{record.place(index)}: {record.names[index]!r} {cause}.") from None
    except BadOption as error:
        raise LitModelError(f"{record.place()}: {error}") from None


class _Parts:
    """A row's values, by the part that each plays."""

    def __init__(self, values: dict[str, Any], objective: str) -> None:
        self.values, self.objective = values, objective
        self.given = {part: value for part, value in values.items() if not is_empty(value)}
        if isinstance(start := values.get("reply_start"), str) and start:  # a reply may start with a new line
            self.given["reply_start"] = start
        self.main = "messages" if "messages" in values else "prompt"  # the part that holds the prompt


# What each objective takes from a row


def _demonstration(row: _Parts) -> Row:
    if "text" in row.values:
        return read_text(row.values["text"], "text")
    prompt, reply = _prompt(row)
    part = "response" if "response" in row.values else "messages"
    messages = _answered(row, prompt, _response(row) if part == "response" else reply, part)
    conversation = _conversation(row, messages)
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise BadValue(part, "has no reply from the assistant, so there is nothing to learn")
    return conversation


def _preference(row: _Parts) -> Preference:
    if _is_pair_of_texts(row):
        if beside := sorted(row.given.keys() - {"chosen", "rejected"}):
            raise BadValue(beside[0], "needs a prompt beside it, or replies that are lists of messages")
        return Preference(read_text(row.values["chosen"], "chosen"), read_text(row.values["rejected"], "rejected"))

    prompt, own_reply = _prompt(row)
    context = [message | {"weight": 0} for message in prompt]
    _, *replies = _split_pair(row)
    sides = []
    for part, reply in zip(("chosen", "rejected"), replies, strict=True):
        if not prompt or reply[0]["role"] != "assistant" or reply[-1]["role"] != "assistant":
            raise BadValue(part, "must be the assistant's reply to a prompt that chosen and rejected share")
        sides.append(_conversation(row, _answered(row, context, reply, part)))
    if own_reply and all(own_reply[-1]["content"] != reply[-1]["content"] for reply in replies):
        warnings.warn("A reply that ends the messages is not used, as DPO compares chosen and rejected.", stacklevel=1)
    return Preference(*sides)


def _question(row: _Parts, record: Record) -> Question:
    given = row.given.get("prompt")
    if row.objective == "generate" and isinstance(given, list) and all(type(item) is int for item in given):
        if beside := sorted(row.given.keys() - {"prompt", "chosen", "rejected"}):
            raise BadValue(beside[0], "cannot go with a prompt that is token ids")
        return Question(None, False, given, record)

    prompt, _ = _prompt(row)
    if not prompt:
        raise BadValue(row.main, "has no message to reply to")
    conversation = _conversation(row, prompt)
    ours = ("weight", REPLY_START)
    plain = [{key: value for key, value in each.items() if key not in ours} for each in conversation.messages]
    is_text = "prompt" in row.values and not holds_messages(given) and not _is_whole_pair(row)
    as_given = _question_text(row) if is_text else plain
    return Question(conversation.with_messages(plain), REPLY_START in prompt[-1], as_given, record)


def _to_score(row: _Parts, record: Record) -> Question | str:
    if _is_pair_of_texts(row):
        return read_text(row.values["chosen"], "chosen")
    question = _question(row, record)._replace(answered=_with_gold(row))
    if question.answered or question.continues or row.main != "messages":
        return question
    messages = _own_messages(row)  # many conversations end with a message that nobody answered
    learned = [i for i, each in enumerate(messages) if i and each["role"] == "assistant" and each.get("weight") != 0]
    if not learned:
        return question
    shorter = _Parts(row.values | {"messages": messages[: learned[-1] + 1]}, row.objective)
    return question._replace(earlier=_question(shorter, record)._replace(answered=_with_gold(shorter)))


def _with_gold(row: _Parts) -> Conversation | None:
    """The reply that finetuning would learn, or else the one that DPO would prefer."""
    prompt, reply = _prompt(row)
    part = "messages"
    if "response" in row.given and not reply:
        response = row.values["response"]
        items = response if isinstance(response, list) else []
        are_messages = any(isinstance(item, dict) and item.keys() & {"role", "from"} for item in items)
        if isinstance(response, dict | list) and not are_messages:
            row.values["response"] = json.dumps(response, ensure_ascii=False, default=str)  # as a reward may want it
        part, reply = "response", _response(row)
    elif "chosen" in row.given:
        part, reply = "chosen", _split_pair(row)[1]
    if not reply or reply[0]["role"] != "assistant" or reply[0].get("weight") == 0:
        return None
    return _conversation(row, _answered(row, prompt, reply, part))


# The prompt


def _prompt(row: _Parts) -> tuple[list[Message], list[Message]]:
    """The messages that the model is to answer, and the reply that ends the row's `messages` if it has one.

    A last message that has the field REPLY_START is one for the model to go on with.
    """
    messages = _own_messages(row)
    reply: list[Message] = []
    continues = _is_true(row, "continue_final_message")
    if row.main == "prompt":  # as in TRL, the assistant's last words in a prompt are the start of the reply
        continues |= _ends_with_the_assistant(messages) and not messages[-1].get("tool_calls")
    elif not continues:
        while _ends_with_the_assistant(messages):
            reply.insert(0, messages.pop())

    if _is_whole_pair(row):
        shared = _split_pair(row)[0]
        said = [message["content"] for message in shared]
        if any(message["content"] not in said for message in messages):
            raise BadValue("chosen", "is a whole conversation, and that lacks a message of the row's prompt")
        messages = shared

    if "reply_start" in row.given:
        if continues:
            raise BadValue("reply_start", "cannot follow a prompt that ends with the start of the reply. Keep one")
        start = row.given["reply_start"]
        text = start if isinstance(start, str) else read_text(start, "reply_start")
        messages, continues = [*messages, {"role": "assistant", "content": text}], True
    if continues:
        if not _ends_with_the_assistant(messages):
            raise BadValue("continue_final_message", "needs messages that end with the start of the assistant's")
        messages[-1] |= {"weight": 0, REPLY_START: messages[-1]["content"]}
    return messages, reply


def _own_messages(row: _Parts) -> list[Message]:
    """A conversation; or Alpaca's columns up to the response; or TRL's prompt, which may be a list of messages."""
    history = read_history(row.given.get("history", []))
    is_blank_here = row.given.keys().isdisjoint((row.main, "input"))
    if is_blank_here and (row.main not in row.values or _is_whole_pair(row)):  # chosen and rejected must hold it
        return history
    if row.main == "messages":
        return read_messages(row.values["messages"], "messages")
    if not holds_messages(row.values.get("prompt")):
        return [*history, {"role": "user", "content": _question_text(row)}]
    if "input" in row.given:
        raise BadValue("input", "cannot follow a prompt that is a list of messages. Put it in one of them")
    return history + [message | {"weight": 0} for message in read_messages(row.values["prompt"], "prompt")]


def _question_text(row: _Parts) -> str:
    parts = [part for part in ("prompt", "input") if part in row.given] or ["prompt"]
    return "\n\n".join(read_text(row.values[part], part) for part in parts)


def _is_pair_of_texts(row: _Parts) -> bool:
    """Whether the row is only a chosen and a rejected text, with no prompt apart."""
    return row.main not in row.values and "input" not in row.given and not holds_messages(row.values["chosen"])


def _is_whole_pair(row: _Parts) -> bool:
    """Whether chosen and rejected have the prompt in them, and are not just the replies to it."""
    parts = [part for part in ("chosen", "rejected") if holds_messages(row.values.get(part))]
    return any(read_reply(row.values[part], part)[0]["role"] != "assistant" for part in parts)


def _split_pair(row: _Parts) -> tuple[list[Message], list[Message], list[Message]]:
    """The messages that open both chosen and rejected, if those are whole conversations, and the rest of each."""
    chosen, rejected = (read_reply(row.values[part], part) for part in ("chosen", "rejected"))
    most = 0 if chosen[0]["role"] == rejected[0]["role"] == "assistant" else min(len(chosen), len(rejected)) - 1
    n_shared = next((index for index in range(most) if chosen[index] != rejected[index]), most)
    return chosen[:n_shared], chosen[n_shared:], rejected[n_shared:]


def _ends_with_the_assistant(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1]["role"] == "assistant"


def _is_true(row: _Parts, part: str) -> bool:
    value = str(row.given.get(part, False)).strip().lower()
    if value not in NO + YES:
        raise BadValue(part, "must be true or false")
    return value in YES


# The prompt with a reply


def _response(row: _Parts) -> list[Message]:
    response = row.values["response"]
    if holds_messages(response) and (holds_messages(row.values.get("prompt")) or isinstance(response, list)):
        replies = read_messages(response, "response")
    else:
        replies = [{"role": "assistant", "content": read_text(response, "response")}]
    if "reasoning" in row.given and replies:
        reasoning = read_text(row.given["reasoning"], "reasoning")
        if replies[-1].setdefault("reasoning", reasoning) != reasoning:
            raise BadValue("reasoning", "differs from the reasoning in the response. Keep one")
    return replies


def _answered(row: _Parts, prompt: list[Message], reply: list[Message], part: str) -> list[Message]:
    """If the prompt ends with the start of the reply, those two become one message."""
    if not (prompt and reply and REPLY_START in prompt[-1] and reply[0]["role"] == "assistant"):
        return prompt + reply
    start, rest = prompt[-1], reply[0]
    if any(rest.get(key) for key in REASONING_KEYS):
        raise BadValue(part, "has reasoning, which would have to come before the start of the reply. Keep one")
    if "reply_start" not in row.given:
        rest = rest | {"content": start["content"] + rest["content"]}
    elif not rest["content"].startswith(start["content"]):
        raise BadValue(part, "has a reply that does not start with the row's reply_start")
    whole = {key: value for key, value in start.items() if key != "weight"} | rest
    return [*prompt[:-1], whole, *reply[1:]]


def _conversation(row: _Parts, messages: list[Message]) -> Conversation:
    """The messages, with the row's system message, tools and template variables."""
    for number, message in enumerate(messages, start=1):
        # We could not tell whether to learn it. In a prompt, it is for the template to know the role.
        if message["role"] not in ROLES and row.objective in ("sft", "dpo"):
            cause = f"has the role {message['role']!r} in message {number}. Use system, user, assistant or tool"
            raise BadValue(row.main, cause)
    if "system" in row.given:
        system = {"role": "system", "content": read_text(row.given["system"], "system")}
        if not messages or messages[0]["role"] != "system":
            messages = [system, *messages]
        elif messages[0]["content"] != system["content"]:
            raise BadValue("system", "differs from the system message in the conversation. Keep one")
    tools, variables = (parsed(row.given.get(part), part) for part in ("tools", "chat_template_kwargs"))
    conversation = Conversation.read(messages, [tools] if isinstance(tools, dict) else tools, variables)
    for number, message in enumerate(conversation.messages, start=1):
        may_be_empty = message["role"] == "tool" or "tool_calls" in message or REPLY_START in message
        if is_blank(message["content"]) and not may_be_empty:
            raise BadValue(row.main, f"has a message {number} that is empty. Fill it in or remove the row")
    return conversation
