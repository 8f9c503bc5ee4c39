"""The chat template to train with. It is saved with the result, so that generating uses the training format."""

from litmodel.errors import LitModelError
from litmodel.tokenizer import Tokenizer
from litmodel.train.data.rows import Rows

_PLAIN_TEXT = "{% for message in messages %}{{ message.content }}{% endfor %}"

_INSTRUCTIONS = r"""
{%- for message in messages %}
    {%- if message.role == 'system' %}
        {{- message.content + '\n\n' }}
    {%- elif message.role == 'assistant' %}
        {{- '### Response:\n' + message.content + eos_token + '\n\n' }}
    {%- else %}
        {{- '### Instruction:\n' + message.content + '\n\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '### Response:\n' }}
{%- endif %}"""

_SYSTEM_INTO_USER = r"""
{%- if messages | length > 1 and messages[0].role == 'system' %}
    {%- set content = messages[0].content + '\n\n' + messages[1].content %}
    {%- set messages = [{'role': messages[1].role, 'content': content}] + messages[2:] | list %}
{%- endif %}
"""


def choose_template(rows: Rows, tokenizer: Tokenizer) -> str:
    """The model's own template, an instruction format if it has none, or no format at all for plain text."""
    bos = "{{ bos_token }}" if tokenizer.encode("")[:1] == [tokenizer.bos_id] else ""
    conversations = [row.content for row in rows if not isinstance(row.content, str)]
    if not conversations:
        return bos + _PLAIN_TEXT
    if not tokenizer.chat_template:
        return bos + _INSTRUCTIONS
    if any(messages[0]["role"] == "system" for messages in conversations) and not _takes_system_message(tokenizer):
        return _SYSTEM_INTO_USER + tokenizer.chat_template
    return tokenizer.chat_template


def _takes_system_message(tokenizer: Tokenizer) -> bool:
    """Some templates refuse one, and some leave it out without a word."""
    question = {"role": "user", "content": "Hello"}
    try:
        one, other = (tokenizer.encode_chat([{"role": "system", "content": text}, question]) for text in "ab")
    except LitModelError:
        return False
    return one != other
