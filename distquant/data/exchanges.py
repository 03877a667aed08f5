"""Rows that hold a prompt in one column and its reply in another, as a chat's messages."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "input", "inputs")
_REPLIES = ("output", "completion", "response", "solution", "answer", "chosen", "target", "targets")
_DETAILS = ("input", "context")  # These follow the prompt in the user's message.


def exchange_columns(cells: Mapping[str, Any]) -> tuple[str, str] | None:
    """The names of the prompt and of the reply, if the row has both."""
    prompt, reply = (
        next((name for name in names if _is_turn(cells.get(name))), None)
        for names in (_PROMPTS, _REPLIES)
    )
    return (prompt, reply) if prompt and reply else None


def exchange_messages(cells: Mapping[str, Any], prompt: str, reply: str) -> list[Any]:
    asked, answered = cells[prompt], cells[reply]
    if not isinstance(asked, list):
        parts = [asked, *(cells.get(name) for name in _DETAILS if name != prompt)]
        text = "\n\n".join(str(part) for part in parts if _is_text(part) and str(part).strip())
        asked = [*_history(cells.get("history")), {"role": "user", "content": text}]
    if not isinstance(answered, list):
        return [*asked, {"role": "assistant", "content": str(answered)}]
    # In many sets of preferences, the chosen reply repeats the whole chat.
    is_whole = answered[0].get("role") in ("system", "user")
    return answered if is_whole else asked + answered


def _history(given: Any) -> list[Any]:
    """Earlier turns, which Alpaca's format lists as pairs."""
    messages = []
    for item in given if isinstance(given, list) else ():
        if isinstance(item, list):
            turns = zip(("user", "assistant"), item, strict=False)
            messages += [{"role": role, "content": text} for role, text in turns]
        else:
            messages.append(item)
    return messages


def _is_text(value: Any) -> bool:
    return isinstance(value, str | int | float | Decimal)


def _is_turn(value: Any) -> bool:
    is_list = isinstance(value, list) and bool(value)
    return isinstance(value[0], Mapping) if is_list else _is_text(value)
