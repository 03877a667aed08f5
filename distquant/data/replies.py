"""Finding the tokens of a chat that the assistant wrote, since only those are ever generated.

Few templates say where a reply lies. So the chat is rendered once more, with marks around each
reply. They are characters for private use, which no template treats specially.
"""

import re
from typing import Any

Message = dict[str, Any]
Span = tuple[int, int]

_REPLY_START = "\U000f0000"
_REPLY_END = "\U000f0001"
_OTHER_START = "\U000f0002"
_MARK = re.compile(f"[{_REPLY_START}{_REPLY_END}{_OTHER_START}]")
# Templates cut a reply at these tags, to move or drop the reasoning, so each part gets marks.
_REASONING_TAG = re.compile(r"(</?think>)")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def with_marks(message: Message) -> Message:
    """Return a copy of a message with marks around a reply's text, or before anyone else's."""
    marked = dict(message)
    if message["role"] != "assistant":
        marked["content"] = _marked(message["content"], _OTHER_START, "")
        return marked

    parts = _REASONING_TAG.split(message["content"])
    parts[::2] = [_marked(part, _REPLY_START, _REPLY_END) for part in parts[::2]]
    marked["content"] = "".join(parts)
    for key in _REASONING_KEYS:
        if isinstance(message.get(key), str):
            marked[key] = _marked(message[key], _REPLY_START, _REPLY_END)
    if "tool_calls" in message:
        marked["tool_calls"] = [_marked_call(call) for call in message["tool_calls"]]
    return marked


def without_marks(text: str) -> str:
    return _MARK.sub("", text)


def reply_spans(marked_text: str, special_tokens: list[str]) -> list[Span]:
    """Return where the replies lie in a rendered chat, once its marks are taken out.

    A reply runs on through the special token that ends its turn, since the model writes that too.
    """
    text = without_marks(marked_text)
    marks = [(mark[0], mark.start() - n) for n, mark in enumerate(_MARK.finditer(marked_text))]
    following = [*(position for _, position in marks[1:]), len(text)]
    tokens = sorted(special_tokens, key=len, reverse=True)
    special_token = re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    spans = []
    for (mark, position), next_position in zip(marks, following, strict=False):
        if mark == _REPLY_START:
            spans.append((position, next_position))
        elif mark == _REPLY_END:
            end_of_turn = special_token.search(text, position, next_position)
            spans.append((position, end_of_turn.end() if end_of_turn else position))
    return [(start, end) for start, end in spans if start < end]


def _marked(text: str, before: str, after: str) -> str:
    """Put marks around a text, but inside any blanks at its ends, which a template may trim."""
    core = text.strip()
    return text.replace(core, f"{before}{core}{after}", 1) if core else text


def _marked_call(call: dict[str, Any]) -> dict[str, Any]:
    """Mark a tool call's name. The reply then runs on from there through the arguments."""
    function = call["function"]
    name = _marked(str(function["name"]), _REPLY_START, _REPLY_END)
    return {**call, "function": {**function, "name": name}}
