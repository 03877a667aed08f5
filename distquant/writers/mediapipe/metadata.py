"""The protocol buffers that tell each bundle's runtime how to start, stop and frame a chat."""

from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

from distquant.writers.mediapipe.text import TextFormat


def litertlm_metadata(text: TextFormat, context: int) -> bytes:
    metadata = LlmMetadata(max_num_tokens=context)
    metadata.llm_model_type.generic_model.SetInParent()
    if text.start is not None:
        metadata.start_token.token_ids.ids.append(text.start)
    for stop in text.stops:
        metadata.stop_tokens.add().token_ids.ids.append(stop)
    if text.chat:
        # Conversations use the template; sessions know only the prefixes and suffixes.
        metadata.jinja_prompt_template = text.chat.jinja()
        for role, (prefix, suffix) in _affixes(text).items():
            affixes = getattr(metadata.prompt_templates, role)
            affixes.prefix, affixes.suffix = prefix, suffix
    return bytes(metadata.SerializeToString())


def task_metadata(text: TextFormat) -> bytes:
    """MediaPipe's LlmParameters, by field number: no small package holds its schema."""
    fields = [_field(5, text.piece(stop)) for stop in text.stops]
    if text.start is not None:
        fields.append(_field(6, text.piece(text.start)))
    if text.chat:
        affixes = _affixes(text)
        (user_prefix, user_suffix), (model_prefix, _) = affixes["user"], affixes["model"]
        # Older releases read the one template in field 8, newer ones a template for each role.
        fields.append(_field(8, _template(user_prefix, user_suffix + model_prefix)))
        roles = (_field(n, _template(*pair)) for n, pair in enumerate(affixes.values(), 1))
        fields.append(_field(17, b"".join(roles)))
    return b"".join(fields)


def _affixes(text: TextFormat) -> dict[str, tuple[str, str]]:
    """One prefix and suffix for each role, so the first turn can't differ from the later ones."""
    chat = text.chat
    assert chat is not None
    later = chat.user_prefix.lstrip()
    gap = chat.user_prefix.removesuffix(later)
    user_prefix = later.removeprefix(text.piece(text.start))
    return {
        "user": (user_prefix, chat.user_suffix),
        "model": (chat.answer_prefix, chat.model_suffix + gap),
        "system": (chat.system_prefix, chat.system_to_user.removesuffix(user_prefix)),
    }


def _template(prefix: str, suffix: str) -> bytes:
    return _field(2, prefix) + _field(3, suffix)


def _field(number: int, content: str | bytes) -> bytes:
    data = content.encode() if isinstance(content, str) else content
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
