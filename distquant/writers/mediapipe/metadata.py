"""The protocol buffers that tell each bundle's runtime how to start, stop and frame a chat."""

from typing import NamedTuple

from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

from distquant.writers.mediapipe.text import TextFormat

# No small package holds the schema of MediaPipe's `LlmParameters`, so it is written by the numbers
# of its fields.
_STOP_TOKEN_FIELD = 5
_START_TOKEN_FIELD = 6
_SINGLE_TEMPLATE_FIELD = 8
_ROLE_TEMPLATES_FIELD = 17
_ROLE_FIELDS = {"user": 1, "model": 2, "system": 3}
_PREFIX_FIELD = 2
_SUFFIX_FIELD = 3
_LENGTH_DELIMITED = 2  # This is protobuf's wire type for strings and nested messages.


class _Affixes(NamedTuple):
    """The text before and after a message."""

    prefix: str
    suffix: str


def litertlm_metadata(text: TextFormat, context: int) -> bytes:
    """Return LiteRT-LM's `LlmMetadata`: the context length, start and stop tokens, and the chat."""
    metadata = LlmMetadata(max_num_tokens=context)
    metadata.llm_model_type.generic_model.SetInParent()
    if text.start is not None:
        metadata.start_token.token_ids.ids.append(text.start)
    for stop in text.stops:
        metadata.stop_tokens.add().token_ids.ids.append(stop)

    if text.chat:
        # The runtime's conversations use the template. Its sessions know only the affixes.
        metadata.jinja_prompt_template = text.chat.jinja()
        templates = metadata.prompt_templates
        affixes = _affixes_by_role(text)
        templates.user.prefix, templates.user.suffix = affixes["user"]
        templates.model.prefix, templates.model.suffix = affixes["model"]
        templates.system.prefix, templates.system.suffix = affixes["system"]
    return bytes(metadata.SerializeToString())


def task_metadata(text: TextFormat) -> bytes:
    """Return MediaPipe's `LlmParameters`: the start and stop tokens, and the chat's affixes."""
    fields = [_encode_field(_STOP_TOKEN_FIELD, text.piece(stop)) for stop in text.stops]
    if text.start is not None:
        fields.append(_encode_field(_START_TOKEN_FIELD, text.piece(text.start)))

    if text.chat:
        affixes = _affixes_by_role(text)
        # Older releases read one template, which must lead from the user's message to the answer.
        user = affixes["user"]
        single = _Affixes(user.prefix, user.suffix + affixes["model"].prefix)
        fields.append(_encode_field(_SINGLE_TEMPLATE_FIELD, _encode_template(single)))
        # Newer releases read a template for each role.
        role_templates = [
            _encode_field(number, _encode_template(affixes[role]))
            for role, number in _ROLE_FIELDS.items()
        ]
        fields.append(_encode_field(_ROLE_TEMPLATES_FIELD, b"".join(role_templates)))
    return b"".join(fields)


def _affixes_by_role(text: TextFormat) -> dict[str, _Affixes]:
    """Return one prefix and one suffix for each role, which must serve for every message of it.

    The user's prefix also opens the chat. So it loses its leading white space, which moves to the
    model's suffix, and any start token, which the runtime puts first by itself.
    """
    chat = text.chat
    assert chat is not None
    stripped_prefix = chat.user_prefix.lstrip()
    white_space = chat.user_prefix.removesuffix(stripped_prefix)
    user_prefix = stripped_prefix.removeprefix(text.piece(text.start))
    return {
        "user": _Affixes(user_prefix, chat.user_suffix),
        "model": _Affixes(chat.answer_prefix, chat.model_suffix + white_space),
        "system": _Affixes(chat.system_prefix, chat.system_to_user.removesuffix(user_prefix)),
    }


def _encode_template(affixes: _Affixes) -> bytes:
    """Encode a prefix and a suffix as MediaPipe's prompt template message."""
    prefix = _encode_field(_PREFIX_FIELD, affixes.prefix)
    suffix = _encode_field(_SUFFIX_FIELD, affixes.suffix)
    return prefix + suffix


def _encode_field(number: int, content: str | bytes) -> bytes:
    """Encode a protobuf field that holds a string or a nested message."""
    data = content.encode() if isinstance(content, str) else content
    tag = (number << 3) | _LENGTH_DELIMITED
    return _encode_varint(tag) + _encode_varint(len(data)) + data


def _encode_varint(value: int) -> bytes:
    """Encode a protobuf varint: 7 bits a byte, lowest first. The top bit says that more follow."""
    encoded = bytearray()
    while value >= 0x80:
        encoded.append((value & 0x7F) | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
