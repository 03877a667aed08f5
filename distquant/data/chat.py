"""A chat row as the text that the model's template makes of it."""

import json
import re
from collections.abc import Callable, Mapping
from datetime import datetime
from decimal import Decimal
from itertools import product
from typing import Any

from distquant.data.columns import (
    MAX_DEPTH,
    Chat,
    as_list,
    by_plain_name,
    checked_text,
    is_blank,
    parsed,
    too_deep,
)
from distquant.data.limits import MAX_MESSAGES
from distquant.errors import UserError, first_line

Message = dict[str, Any]

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
# A template may rightly drop or rewrite messages of these roles, such as earlier reasoning.
_OPTIONAL_ROLES = ("system", "developer", "assistant", "tool")
_OTHER_PARTS = re.compile("text|image|audio|video|file|document|tool_|thinking|reasoning|refusal")
# A template that printed today's date would change the tokens overnight, and break a resumed run.
_DATE = datetime(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def render(chat: Chat, tokenizer: Any, warn: Callable[[str], None]) -> str:
    """The chat's text, with the template's special tokens, or "" if every message is blank."""
    messages = _messages(chat, warn)
    if not any(message["content"].strip() or "tool_calls" in message for message in messages):
        return ""
    if not getattr(tokenizer, "chat_template", None):
        if not chat.needs_template:
            return checked_text("\n\n".join(m["content"] for m in messages), chat.where)
        raise UserError(
            f"{chat.where} is a chat, and the model's tokenizer has no chat template. Use the "
            "instruction-tuned model, put a chat_template.jinja beside the tokenizer, or pass "
            "plain text."
        )
    tools, problems = _tools(chat), []
    # Most templates want arguments as a mapping and content as a string, but not all.
    for as_strings, as_parts in product((False, True), repeat=2):
        form = [_in_form(message, as_strings, as_parts) for message in messages]
        try:
            text = _apply_template(form, tools, tokenizer)
        except Exception as error:  # A template is a program, and may raise anything.
            problems.append(first_line(error).rstrip("."))
            continue
        if problem := _left_out(messages, text):
            problems.append(problem)
        # A template that expects a string prints a list of parts as Python's repr.
        elif not (as_parts and "[{'type': 'text'" in text):
            return checked_text(text, chat.where)
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    if any(not isinstance(call["function"]["arguments"], dict) for call in calls):
        problems[0] += "; a tool call's `arguments` are not a JSON object"
    raise UserError(
        f"{chat.where} can't go through the model's chat template ({problems[0]}). "
        "Repair or remove that row."
    )


def _apply_template(messages: list[Message], tools: list[Any] | None, tokenizer: Any) -> str:
    template = tokenizer.get_chat_template(tools=tools)
    template = _TODAY.sub(lambda call: json.dumps(_DATE.strftime(call[2])), template)
    return tokenizer.apply_chat_template(messages, tools, chat_template=template, tokenize=False)


def _in_form(message: Message, as_strings: bool, as_parts: bool) -> Message:
    message = dict(message)
    if as_parts:
        message["content"] = [{"type": "text", "text": message["content"]}]
    if as_strings and "tool_calls" in message:
        message["tool_calls"] = [
            call
            | {"function": call["function"] | {"arguments": _json(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
    return message


def _left_out(messages: list[Message], text: str) -> str:
    """Which message `text` lacks, if any. Some templates skip a role or content they don't know."""
    for number, message in enumerate(messages, 1):
        word = max(re.findall(r"\w+", message["content"][:1000]), key=len, default="")
        if message["role"] not in _OPTIONAL_ROLES and word not in text:
            return f"it leaves out message {number}, whose role is `{message['role']}`"
    return ""


def _tools(chat: Chat) -> list[Any] | None:
    if chat.tools is None or is_blank(chat.tools):
        return None
    listed = _plain(as_list(chat.tools, f"{chat.where}: its `tools`"), chat.where)
    return [parsed(tool, chat.where) for tool in listed] or None


def _messages(chat: Chat, warn: Callable[[str], None]) -> list[Message]:
    """The chat's messages in the form that transformers documents, whatever form the row has."""
    if len(chat.messages) > MAX_MESSAGES:
        raise UserError(f"{chat.where} is over the limit of {MAX_MESSAGES:,} messages. Split it.")
    given = _plain(chat.messages, chat.where)
    if all(isinstance(turn, str) for turn in given):
        given = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(given)]
    messages = [
        _message(message, f"{chat.where}, message {number},", warn)
        for number, message in enumerate(given, 1)
    ]
    if isinstance(chat.system, str) and chat.system.strip() and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": chat.system})
    return messages


def _message(given: Any, where: str, warn: Callable[[str], None]) -> Message:
    message = by_plain_name(given) if isinstance(given, dict) else {}
    role = message.pop("role", None) or message.pop("from", None)
    if not isinstance(role, str):
        raise UserError(f'{where} has no role. Write it as {{"role": "user", "content": "..."}}.')
    role = role.strip().lower()
    content = [message.pop(key) for key in ("content", "value", "text", "parts") if key in message]
    calls = message.pop("tool_calls", None) or message.pop("function_call", None) or []
    if role == "function_call" and content:  # ShareGPT stores a tool call as the message's text.
        calls, content = content[0], []
    if not content and not calls and message.keys() - {"name", "tool_call_id", "weight"}:
        raise UserError(f"{where} has no `content`, only {', '.join(f'`{k}`' for k in message)}.")
    message |= {"role": _ROLES.get(role, role), "content": _text(content[:1], warn)}
    if calls := parsed(calls, where):
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_tool_call(call, where) for call in listed]
    return message


def _text(parts: list[Any], warn: Callable[[str], None]) -> str:
    """The text of a message's content: a string, a tool's answer as JSON, or a list of parts."""
    texts = []
    for part in parts:
        if isinstance(part, list) and all(map(_is_part, part)):
            texts.append(_text(part, warn))
        elif not (isinstance(part, dict) and _is_part(part)):
            texts.append(_json(part))
        elif "text" in part:
            texts.append(_json(part["text"]))
        else:
            warn(f"Chats hold parts of type `{part['type']}`. Only their text is used.")
    return "".join(texts)


def _is_part(value: Any) -> bool:
    if isinstance(value, dict):
        return "text" in value or bool(_OTHER_PARTS.search(str(value.get("type"))))
    return isinstance(value, str)


def _tool_call(given: Any, where: str) -> dict[str, Any]:
    call = given if isinstance(given, dict) and "function" in given else {"function": given}
    function = call["function"]
    if not (isinstance(function, dict) and "name" in function):
        raise UserError(f"{where} has a tool call without a `name`. Repair or remove that row.")
    arguments = parsed(function.get("arguments") or {}, where)
    return {"type": "function"} | call | {"function": function | {"arguments": arguments}}


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _plain(value: Any, where: str, depth: int = 1) -> Any:
    """`value` in JSON's types. Nulls are dropped: Arrow adds one for each key of any other row."""
    if depth > MAX_DEPTH:
        raise too_deep(where)
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {k: _plain(v, where, depth + 1) for k, v in value.items() if v is not None}
    if isinstance(value, list | tuple):
        return [_plain(item, where, depth + 1) for item in value]
    return float(value) if isinstance(value, Decimal) else value
