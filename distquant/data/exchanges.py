"""Turn an exchange, which is a row with a prompt and its reply in two columns, into a chat."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "input", "inputs")
_REPLIES = ("output", "completion", "response", "solution", "answer", "chosen", "target", "targets")
_DETAILS = ("input", "context")  # These columns follow the prompt in the user's message.


def exchange_columns(cells: Mapping[str, Any]) -> tuple[str, str] | None:
    """Return the names of a row's prompt column and reply column, or None if it lacks either."""
    prompt_column = _first_filled_column(cells, _PROMPTS)
    reply_column = _first_filled_column(cells, _REPLIES)
    if prompt_column and reply_column:
        return prompt_column, reply_column
    return None


def exchange_messages(cells: Mapping[str, Any], prompt_column: str, reply_column: str) -> list[Any]:
    """Return a row's history, prompt and reply as chat messages.

    The prompt and the reply may each be text, or a list of messages already.
    """
    prompt = cells[prompt_column]
    reply = cells[reply_column]

    if isinstance(prompt, list):
        messages = prompt
    else:
        details = [cells.get(name) for name in _DETAILS if name != prompt_column]
        parts = [str(part) for part in (prompt, *details) if _is_text(part)]
        text = "\n\n".join(part for part in parts if part.strip())
        messages = [*_history_messages(cells.get("history")), {"role": "user", "content": text}]

    if not isinstance(reply, list):
        return [*messages, {"role": "assistant", "content": str(reply)}]
    # In many data sets of preferences, the chosen reply repeats the whole chat.
    if reply[0].get("role") in ("system", "user"):
        return reply
    return messages + reply


def _history_messages(history: Any) -> list[Any]:
    """Return the earlier turns of a chat, which Alpaca's format lists as [prompt, reply] pairs."""
    if not isinstance(history, list):
        return []
    messages = []
    for item in history:
        if isinstance(item, list):
            for role, text in zip(("user", "assistant"), item, strict=False):
                messages.append({"role": role, "content": text})
        else:
            messages.append(item)
    return messages


def _first_filled_column(cells: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    """Return the first of these columns that holds text or a list of messages."""
    for name in names:
        value = cells.get(name)
        is_messages = isinstance(value, list) and len(value) > 0 and isinstance(value[0], Mapping)
        if is_messages or _is_text(value):
            return name
    return None


def _is_text(value: Any) -> bool:
    return isinstance(value, str | int | float | Decimal)
