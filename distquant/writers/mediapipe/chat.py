"""A model's chat template, reduced to the fixed text around each message.

The runtime can't run most Hugging Face templates, since it passes each message as a list of parts.
So we render the model's template with placeholder messages, and keep what surrounds them.
"""

import json
import re
from dataclasses import asdict, dataclass
from typing import Any

from jinja2 import TemplateError

from distquant.errors import UserError, first_line

_PLACEHOLDER = "DISTQUANTMESSAGE"
_TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError)
# Some templates print today's date, which a file can't know. Llama 3 falls back on this date.
_FIXED_DATE = "{% macro strftime_now(format) %}26 Jul 2024{% endmacro %}"


@dataclass(frozen=True)
class Chat:
    """The fixed text that a chat template puts before and after each kind of message."""

    opening: str  # This precedes a user's first message, and holds any default system prompt.
    user_prefix: str
    user_suffix: str
    model_prefix: str  # This precedes an earlier answer of the model's.
    model_suffix: str
    answer_prefix: str  # This precedes the answer that is about to be generated.
    system_prefix: str
    system_to_user: str  # This lies between a system message and the user's first.
    trimmed: tuple[str, ...]  # Messages of these roles lose the white space around them.

    @property
    def fixed_text(self) -> str:
        """All the prefixes and suffixes in one string, to search for special tokens."""
        return "".join(value for value in asdict(self).values() if isinstance(value, str))

    def jinja(self) -> str:
        """Return a Jinja template that the runtime can run, and that renders this fixed text.

        The runtime calls a reply's role `assistant` or `model`. The template raises an error on
        anything that it has no text for, which would otherwise pass for the model's words.
        """
        fields = asdict(self)
        literals = {name: json.dumps(value, ensure_ascii=False) for name, value in fields.items()}
        one_line = "".join(line.strip() for line in _TEMPLATE.splitlines())
        return one_line % literals


_TEMPLATE = """
{%% if tools %%}{{ raise_exception("This model's file has no format for tools.") }}{%% endif %%}
{%% for message in messages %%}
    {%% if message.role not in ["system", "user", "assistant", "model"] %%}
        {{ raise_exception("This model's file has no format for the role " ~ message.role) }}
    {%% elif message.tool_calls %%}
        {{ raise_exception("This model's file has no format for tool calls.") }}
    {%% endif %%}
    {%% if message.role == "system" %%}{{ %(system_prefix)s }}
    {%% elif message.role != "user" %%}{{ %(model_prefix)s }}
    {%% elif loop.first %%}{{ %(opening)s }}
    {%% elif messages[loop.index0 - 1].role == "system" %%}{{ %(system_to_user)s }}
    {%% else %%}{{ %(user_prefix)s }}
    {%% endif %%}
    {%% set text %%}
        {%% if message.content is string %%}{{ message.content }}
        {%% else %%}{%% for part in message.content %%}
            {{ part.text if part.text is string else raise_exception("It takes only text.") }}
        {%% endfor %%}
        {%% endif %%}
    {%% endset %%}
    {%% set role = message.role if message.role in ["system", "user"] else "assistant" %%}
    {{ text | trim if role in %(trimmed)s else text }}
    {%% if message.role == "user" %%}{{ %(user_suffix)s }}
    {%% elif message.role != "system" %%}{{ %(model_suffix)s }}
    {%% endif %%}
{%% endfor %%}
{%% if add_generation_prompt %%}{{ %(answer_prefix)s }}{%% endif %%}
"""


def derive_chat(tokenizer: Any, start: str) -> Chat:
    """Find the fixed text around each kind of message, by rendering the tokenizer's template.

    `start` is the token that the runtime puts first by itself, or is empty if it puts none.
    """
    try:
        opening, user_to_answer = _text_around(tokenizer, "user", ask_for_answer=True)
        _, after_user = _text_around(tokenizer, "user")
        _, _, after_model = _text_around(tokenizer, "user", "assistant")
        _, user_to_model, model_to_user, _ = _text_around(
            tokenizer, "user", "assistant", "user", ask_for_answer=True
        )
    except _TEMPLATE_ERRORS as error:
        raise UserError(
            f"The chat template can't be reduced to text around each turn ({first_line(error)}). "
            "Put a plain one in chat_template.jinja beside the weights."
        ) from None

    try:
        system_prefix, system_to_user, _ = _text_around(
            tokenizer, "system", "user", ask_for_answer=True
        )
    except _TEMPLATE_ERRORS:
        # The template has no system role, so a system prompt leads the user's first message.
        system_prefix = opening
        system_to_user = "\n\n"

    # The text between two messages is one's suffix and the next one's prefix. The suffix is the
    # part that stays the same, whatever follows.
    user_suffix = _common_prefix(tokenizer, after_user, user_to_model, user_to_answer)
    model_suffix = _common_prefix(tokenizer, after_model, model_to_user)
    model_suffix = _cut_after_special_token(model_suffix, tokenizer)
    roles = ("system", "user", "assistant")
    return Chat(
        opening=opening.removeprefix(start),
        user_prefix=model_to_user.removeprefix(model_suffix),
        user_suffix=user_suffix,
        model_prefix=user_to_model.removeprefix(user_suffix),
        model_suffix=model_suffix,
        answer_prefix=user_to_answer.removeprefix(user_suffix),
        system_prefix=system_prefix.removeprefix(start),
        system_to_user=system_to_user,
        trimmed=tuple(role for role in roles if _trims_messages(tokenizer, role)),
    )


def special_tokens(tokenizer: Any) -> dict[str, int]:
    """Return the id of each of the tokenizer's special tokens, by the token's text."""
    added_tokens = tokenizer.added_tokens_decoder
    return {token.content: token_id for token_id, token in added_tokens.items() if token.special}


def _text_around(
    tokenizer: Any, *roles: str, ask_for_answer: bool = False, padded_role: str = ""
) -> list[str]:
    """Render a chat with messages of these roles, and return the text before, between and after.

    The messages of `padded_role` get a tab at each end, which then counts as text around them.
    """
    messages = []
    for role in roles:
        content = f"\t{_PLACEHOLDER}\t" if role == padded_role else _PLACEHOLDER
        messages.append({"role": role, "content": content})

    template = _FIXED_DATE + tokenizer.get_chat_template()
    text = tokenizer.apply_chat_template(
        messages, chat_template=template, tokenize=False, add_generation_prompt=ask_for_answer
    )
    if text.count(_PLACEHOLDER) != len(roles):
        raise ValueError("it drops, repeats or rewrites a message")
    return list(text.split(_PLACEHOLDER))


def _trims_messages(tokenizer: Any, role: str) -> bool:
    """Return whether the chat template strips the white space around a message of this role."""
    roles = ("system", "user") if role == "system" else ("user", "assistant", "user")
    try:
        return _text_around(tokenizer, *roles, padded_role=role) == _text_around(tokenizer, *roles)
    except _TEMPLATE_ERRORS:
        return False


def _common_prefix(tokenizer: Any, *texts: str) -> str:
    """Return the longest prefix of all the texts that doesn't end inside an added token.

    Comparing characters alone would fail: Phi-3's `<|assistant|>` begins as `<|endoftext|>` does.
    """
    added_tokens = sorted(tokenizer.get_added_vocab(), key=len, reverse=True)
    token_or_character = re.compile("|".join([*map(re.escape, added_tokens), "."]), re.DOTALL)
    split_texts = [token_or_character.findall(text) for text in texts]

    prefix = ""
    for pieces in zip(*split_texts, strict=False):
        if len(set(pieces)) > 1:
            break
        prefix += pieces[0]
    return prefix


def _cut_after_special_token(suffix: str, tokenizer: Any) -> str:
    """Return an answer's suffix up to and including its first special token, or empty if none.

    The runtime assumes that the model has generated this suffix, and generating ends at a stop
    token. So what follows that token must open the next message, or the model would never see it.
    """
    any_special_token = "|".join(map(re.escape, special_tokens(tokenizer)))
    match = re.search(any_special_token, suffix)
    return suffix[: match.end()] if match else ""
