"""How the runtime turns text into tokens: the tokenizer, its start and stop tokens, the chat."""

import json
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from distquant.base.files import read_json
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.writers.mediapipe.chat import Chat, derive_chat, special_tokens


@dataclass(frozen=True)
class TextFormat:
    tokenizer: Any
    start: int | None  # only if the tokenizer puts it before plain text
    stops: list[int]
    chat: Chat | None

    def piece(self, token: int | None) -> str:
        return "" if token is None else str(self.tokenizer.convert_ids_to_tokens(token))


def read_text_format(source: Source) -> TextFormat:
    tokenizer, name = source.tokenizer(), source.location.name
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(
            f"LiteRT-LM can't run the tokenizer of {name}. Put a tokenizer.json beside the weights."
        )
    bos = tokenizer.bos_token_id
    start = bos if tokenizer("a")["input_ids"][0] == bos else None
    chat = None
    if tokenizer.chat_template:
        chat = derive_chat(tokenizer, "" if start is None else tokenizer.bos_token)
    if not (stops := _stop_tokens(source, tokenizer, chat)):
        raise UserError(
            f"{name} has no end-of-sequence token, and LiteRT-LM needs one. Set eos_token_id in "
            "generation_config.json."
        )
    return TextFormat(tokenizer, start, stops, chat)


def tokenizer_json(text: TextFormat) -> bytes:
    """The tokenizer that transformers runs, made fit for decoding one token at a time."""
    content = json.loads(text.tokenizer.backend_tokenizer.to_str())
    content |= {"truncation": None, "padding": None, "decoder": _keep_spaces(content["decoder"])}
    return json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode()


def sentencepiece_model(source: Source) -> Any:
    """None if there is none. Llama 3 keeps a file of another format under the same name."""
    if (path := source.companions().get("tokenizer.model")) is None:
        return None
    try:
        model = ModelProto.FromString(path.read_bytes())
    except DecodeError:
        return None
    return model if model.pieces else None


def sentencepiece_bytes(source: Source, text: TextFormat) -> bytes:
    """SentencePiece never finds a control token in text, and lacks tokens that were added
    later. Chat markers are often one or the other, so they become user-defined pieces."""
    model, kinds = sentencepiece_model(source), ModelProto.SentencePiece
    for token in range(len(model.pieces), _vocab(source, text.tokenizer)):
        model.pieces.add(piece=text.piece(token), type=kinds.USER_DEFINED)
    markers = text.chat.fixed_text if text.chat else ""
    for piece in model.pieces:
        if piece.type == kinds.CONTROL and piece.piece in markers:
            piece.type = kinds.USER_DEFINED
    return bytes(model.SerializeToString())


def _stop_tokens(source: Source, tokenizer: Any, chat: Chat | None) -> list[int]:
    settings = source.companions().get("generation_config.json")
    generation = read_json(settings) if settings else {}
    declared = generation.get("eos_token_id", source.config_json.get("eos_token_id"))
    stops = {*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id}
    if chat:
        stops |= {n for token, n in special_tokens(tokenizer).items() if token in chat.model_suffix}
    return sorted(token for token in stops if token in range(_vocab(source, tokenizer)))


def _vocab(source: Source, tokenizer: Any) -> int:
    """The tokens that both the tokenizer and the embedding have. Embeddings are often padded, and
    Gemma 3 1B has no row for its image token."""
    return min(len(tokenizer), source.arch.vocab_size)


def _keep_spaces(decoder: dict[str, Any] | None) -> dict[str, Any] | None:
    """SentencePiece-style decoders drop a text's leading space, which here is every word's."""
    if decoder and decoder["type"] == "Sequence":
        steps = [_keep_spaces(step) for step in decoder["decoders"] if step["type"] != "Strip"]
        return decoder | {"decoders": steps}
    if decoder and decoder["type"] == "Metaspace":
        return decoder | {"prepend_scheme": "never"}
    return decoder
