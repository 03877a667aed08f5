"""A chat template reduced to the fixed text around each turn.

The runtime can't run most Hugging Face templates: it passes each message as a list of parts.
"""

import json
import re
from dataclasses import asdict, dataclass
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError

from distquant.errors import UserError, first_line

_MARK = "DISTQUANTMESSAGE"
_REJECTED = (TemplateError, TypeError, ValueError)
# For templates that print today's date, which a file can't know. Llama 3 falls back on this one.
_FIXED_DATE = "{% macro strftime_now(format) %}26 Jul 2024{% endmacro %}"


@dataclass(frozen=True)
class Chat:
    opening: str  # before a first message of the user's: it holds any default system prompt
    user_prefix: str
    user_suffix: str
    model_prefix: str  # before an earlier answer
    model_suffix: str
    answer_prefix: str  # before the answer to come
    system_prefix: str
    system_to_user: str  # between a system message and the user's first
    trimmed: tuple[str, ...]  # the roles whose messages lose the white space around them

    @property
    def fixed_text(self) -> str:
        return "".join(value for value in asdict(self).values() if isinstance(value, str))

    def jinja(self) -> str:
        """A template for the runtime's conversations, where a reply's role has two spellings.
        It raises on what it has no text for, which would otherwise pass for the model's words."""
        text = {name: json.dumps(value, ensure_ascii=False) for name, value in asdict(self).items()}
        return "".join(line.strip() for line in _TEMPLATE.splitlines()) % text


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
    """`start` is the token that the runtime puts first by itself, or empty."""
    try:
        opening, to_answer = _around(tokenizer, "user", answer=True)
        _, after_user = _around(tokenizer, "user")
        *_, after_model = _around(tokenizer, "user", "assistant")
        _, to_model, to_user, _ = _around(tokenizer, "user", "assistant", "user", answer=True)
    except _REJECTED as error:
        raise UserError(
            f"The chat template can't be reduced to text around each turn ({first_line(error)}). "
            "Put a plain one in chat_template.jinja beside the weights."
        ) from None
    try:
        system_prefix, system_to_user, _ = _around(tokenizer, "system", "user", answer=True)
    except _REJECTED:  # the template has no system role, so that text leads the first message
        system_prefix, system_to_user = opening, "\n\n"
    user_suffix = _common_start(tokenizer, after_user, to_model, to_answer)
    model_suffix = _up_to_special(_common_start(tokenizer, after_model, to_user), tokenizer)
    return Chat(
        opening=opening.removeprefix(start),
        user_prefix=to_user.removeprefix(model_suffix),
        user_suffix=user_suffix,
        model_prefix=to_model.removeprefix(user_suffix),
        model_suffix=model_suffix,
        answer_prefix=to_answer.removeprefix(user_suffix),
        system_prefix=system_prefix.removeprefix(start),
        system_to_user=system_to_user,
        trimmed=tuple(role for role in ("system", "user", "assistant") if _trims(tokenizer, role)),
    )


def special_tokens(tokenizer: Any) -> dict[str, int]:
    return {t.content: n for n, t in tokenizer.added_tokens_decoder.items() if t.special}


def _around(tokenizer: Any, *roles: str, answer: bool = False, padded: str = "") -> list[str]:
    """The text before, between and after messages of these roles. The `padded` role's messages
    have a tab at each end, which then counts as text around them."""
    messages = [{"role": r, "content": f"\t{_MARK}\t" if r == padded else _MARK} for r in roles]
    template = _FIXED_DATE + tokenizer.get_chat_template()
    text = tokenizer.apply_chat_template(
        messages, chat_template=template, tokenize=False, add_generation_prompt=answer
    )
    if text.count(_MARK) != len(roles):
        raise ValueError("it drops, repeats or rewrites a message")
    return list(text.split(_MARK))


def _trims(tokenizer: Any, role: str) -> bool:
    roles = ("system", "user") if role == "system" else ("user", "assistant", "user")
    try:
        return _around(tokenizer, *roles, padded=role) == _around(tokenizer, *roles)
    except _REJECTED:
        return False


def _common_start(tokenizer: Any, *texts: str) -> str:
    """It never ends inside a marker: Phi-3's `<|assistant|>` begins as `<|endoftext|>` does."""
    markers = sorted(tokenizer.get_added_vocab(), key=len, reverse=True)
    unit = re.compile("|".join([*map(re.escape, markers), "."]), re.DOTALL)
    columns = zip(*map(unit.findall, texts), strict=False)
    return "".join(column[0] for column in takewhile(lambda c: len(set(c)) == 1, columns))


def _up_to_special(suffix: str, tokenizer: Any) -> str:
    """The runtime takes an answer's suffix for generated, and generating ends at a stop token.
    So what follows that token must open the next turn, or the model would never see it."""
    found = re.search("|".join(map(re.escape, special_tokens(tokenizer))), suffix)
    return suffix[: found.end()] if found else ""
