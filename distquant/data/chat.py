"""Render a chat row as text, through the model's chat template."""

import json
import re
from collections.abc import Callable, Mapping
from datetime import datetime
from decimal import Decimal
from itertools import cycle, product
from typing import Any

from distquant.data import replies
from distquant.data.columns import (
    MAX_DEPTH,
    Chat,
    as_list,
    by_normal_name,
    check_encodable,
    is_blank,
    nesting_error,
    parse_if_json,
)
from distquant.data.limits import MAX_MESSAGES
from distquant.errors import UserError, first_line

Message = dict[str, Any]
Warn = Callable[[str], None]

# Published data sets use these names for the roles that templates know.
_ROLE_ALIASES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
}
# A template may rightly drop or rewrite messages of these roles, such as earlier reasoning.
_OPTIONAL_ROLES = ("system", "developer", "assistant", "tool")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_METADATA_KEYS = {"name", "tool_call_id", "weight"}
_PART_TYPES = re.compile("text|image|audio|video|file|document|tool_|thinking|reasoning|refusal")
_CHARACTERS_SEARCHED = 1000

# A template that printed today's date would change the tokens overnight, and break a resumed run.
_FIXED_DATE = datetime(2025, 1, 1)
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")


def render(chat: Chat, tokenizer: Any, warn: Warn, marks_replies: bool = False) -> str:
    """Return the chat's text with its special tokens, or "" if every message is blank.

    With `marks_replies`, the text also has the marks of `replies.py`.
    """
    messages = _standard_messages(chat, warn)
    if marks_replies:
        messages = [replies.with_marks(message) for message in messages]
    if not any(message["content"].strip() or "tool_calls" in message for message in messages):
        return ""

    if getattr(tokenizer, "chat_template", None):
        text = _render_in_any_form(messages, _tools(chat), tokenizer, chat.where)
    elif not chat.needs_template:
        text = "\n\n".join(message["content"] for message in messages)
    else:
        raise UserError(
            f"{chat.where} is a chat, and the model's tokenizer has no chat template. Use the "
            "instruction-tuned model, put a chat_template.jinja beside the tokenizer, or pass "
            "plain text."
        )
    check_encodable(text, chat.where)
    return text


def _render_in_any_form(
    messages: list[Message], tools: list[Any] | None, tokenizer: Any, where: str
) -> str:
    """Apply the chat template to the first form of the messages that it renders in full.

    Most templates want a tool call's arguments as a mapping and a message's content as a string.
    Some want the arguments as a JSON string, or the content as a list of parts.
    """
    problems = []
    for arguments_as_string, content_as_parts in product((False, True), repeat=2):
        form = [_in_form(message, arguments_as_string, content_as_parts) for message in messages]
        try:
            text = _apply_template(form, tools, tokenizer)
        except Exception as error:  # A template is a program, and may raise anything.
            problems.append(first_line(error).rstrip("."))
            continue

        omission = _describe_omitted_message(messages, text)
        if omission:
            problems.append(omission)
            continue
        # A template that expects a string prints a list of parts as Python's repr.
        printed_the_parts = content_as_parts and "[{'type': 'text'" in text
        if not printed_the_parts:
            return text

    cause = problems[0]
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    if any(not isinstance(call["function"]["arguments"], dict) for call in calls):
        cause += "; a tool call's `arguments` are not a JSON object"
    raise UserError(
        f"{where} can't go through the model's chat template ({cause}). Repair or remove that row."
    )


def _apply_template(messages: list[Message], tools: list[Any] | None, tokenizer: Any) -> str:
    """Apply the tokenizer's chat template, with a fixed date wherever it asks for today's."""

    def fixed_date(call: re.Match[str]) -> str:
        return json.dumps(_FIXED_DATE.strftime(call["format"]))

    template = _DATE_CALL.sub(fixed_date, tokenizer.get_chat_template(tools=tools))
    return tokenizer.apply_chat_template(messages, tools, chat_template=template, tokenize=False)


def _in_form(message: Message, arguments_as_string: bool, content_as_parts: bool) -> Message:
    """Return a copy of a message, with its content and its tool calls in the given form."""
    message = dict(message)
    if content_as_parts:
        message["content"] = [{"type": "text", "text": message["content"]}]
    if arguments_as_string and "tool_calls" in message:
        calls = []
        for call in message["tool_calls"]:
            function = call["function"]
            function = {**function, "arguments": _as_string(function["arguments"])}
            calls.append({**call, "function": function})
        message["tool_calls"] = calls
    return message


def _describe_omitted_message(messages: list[Message], text: str) -> str | None:
    """Say which message the rendered text lacks, or return None if it lacks none.

    Some templates silently skip a role or a kind of content that they don't know. A message counts
    as present if its longest word is, since a template may trim or escape the rest. Only the
    messages of the user and of unknown roles are checked.
    """
    for number, message in enumerate(messages, 1):
        words = re.findall(r"\w+", message["content"][:_CHARACTERS_SEARCHED])
        longest_word = max(words, key=len, default="")
        if message["role"] not in _OPTIONAL_ROLES and longest_word not in text:
            return f"it leaves out message {number}, whose role is `{message['role']}`"
    return None


def _tools(chat: Chat) -> list[Any] | None:
    """Return the definitions of the tools that the chat may call, or None if it has none."""
    if chat.tools is None or is_blank(chat.tools):
        return None
    tools = as_list(chat.tools, f"{chat.where}: its `tools`")
    tools = _in_json_types(tools, chat.where)
    return [parse_if_json(tool, chat.where) for tool in tools] or None


def _standard_messages(chat: Chat, warn: Warn) -> list[Message]:
    """Return the chat's messages in the form that transformers documents, whatever the row's."""
    if len(chat.messages) > MAX_MESSAGES:
        raise UserError(f"{chat.where} is over the limit of {MAX_MESSAGES:,} messages. Split it.")

    raw_messages = _in_json_types(chat.messages, chat.where)
    if all(isinstance(message, str) for message in raw_messages):
        turns = zip(cycle(("user", "assistant")), raw_messages)
        raw_messages = [{"role": role, "content": text} for role, text in turns]
    messages = [
        _standard_message(message, f"{chat.where}, message {number},", warn)
        for number, message in enumerate(raw_messages, 1)
    ]

    has_system_column = isinstance(chat.system, str) and chat.system.strip()
    if has_system_column and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": chat.system})
    return messages


def _standard_message(raw_message: Any, where: str, warn: Warn) -> Message:
    """Return a message with a standard `role`, a string as `content` and any `tool_calls`."""
    message = by_normal_name(raw_message) if isinstance(raw_message, dict) else {}
    role = message.pop("role", None) or message.pop("from", None)
    if not isinstance(role, str):
        raise UserError(f'{where} has no role. Write it as {{"role": "user", "content": "..."}}.')
    role = role.strip().lower()

    contents = [message.pop(key) for key in _CONTENT_KEYS if key in message]
    calls = message.pop("tool_calls", None) or message.pop("function_call", None) or []
    if role == "function_call" and contents:
        # ShareGPT stores a tool call as the message's text.
        calls = contents[0]
        contents = []
    if not contents and not calls and message.keys() - _METADATA_KEYS:
        other_keys = ", ".join(f"`{key}`" for key in message)
        raise UserError(f"{where} has no `content`, only {other_keys}.")

    message["role"] = _ROLE_ALIASES.get(role, role)
    message["content"] = _content_text(contents[0], warn) if contents else ""
    calls = parse_if_json(calls, where)
    if calls:
        if not isinstance(calls, list):
            calls = [calls]
        message["tool_calls"] = [_standard_tool_call(call, where) for call in calls]
    return message


def _content_text(content: Any, warn: Warn) -> str:
    """Return the text of a message's content: a string, a list of parts, or a tool's answer."""
    if isinstance(content, list) and all(map(_is_part, content)):
        return "".join(_content_text(part, warn) for part in content)
    if isinstance(content, dict) and _is_part(content):
        if "text" in content:
            return _as_string(content["text"])
        warn(f"Chats hold parts of type `{content['type']}`. Only their text is used.")
        return ""
    return _as_string(content)


def _is_part(value: Any) -> bool:
    """Return whether a value is one part of a message's content, such as text or an image."""
    if isinstance(value, dict):
        return "text" in value or bool(_PART_TYPES.search(str(value.get("type"))))
    return isinstance(value, str)


def _standard_tool_call(raw_call: Any, where: str) -> dict[str, Any]:
    """Return a tool call as `{"type": "function", "function": {"name": ..., "arguments": ...}}`."""
    is_wrapped = isinstance(raw_call, dict) and "function" in raw_call
    call = raw_call if is_wrapped else {"function": raw_call}
    function = call["function"]
    if not (isinstance(function, dict) and "name" in function):
        raise UserError(f"{where} has a tool call without a `name`. Repair or remove that row.")

    arguments = parse_if_json(function.get("arguments") or {}, where)
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}


def _as_string(value: Any) -> str:
    """Return a string as it is, and any other value as JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def _in_json_types(value: Any, where: str, depth: int = 1) -> Any:
    """Convert a nested value to dicts, lists and floats, and drop the keys whose value is null.

    Arrow gives a row a null for each key that only other rows have, and a template would print it.
    """
    if depth > MAX_DEPTH:
        raise nesting_error(where)
    if hasattr(value, "tolist"):
        value = value.tolist()

    if isinstance(value, Mapping):
        return {
            key: _in_json_types(item, where, depth + 1)
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, list | tuple):
        return [_in_json_types(item, where, depth + 1) for item in value]
    if isinstance(value, Decimal):
        return float(value)
    return value
