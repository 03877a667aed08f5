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
    """A model's tokenizer, the ids of its start and stop tokens, and its chat format."""

    tokenizer: Any
    start: int | None  # This is None unless the tokenizer puts a start token before plain text.
    stops: list[int]
    chat: Chat | None

    def piece(self, token: int | None) -> str:
        """Return a token's spelling in the vocabulary, or an empty string for None."""
        return "" if token is None else str(self.tokenizer.convert_ids_to_tokens(token))


def read_text_format(source: Source) -> TextFormat:
    """Return a model's text format, or refuse a tokenizer that LiteRT-LM can't use."""
    tokenizer = source.tokenizer()
    model_name = source.location.name
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(
            f"LiteRT-LM can't run the tokenizer of {model_name}. Put a tokenizer.json beside the "
            "weights."
        )

    adds_start_token = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    start = tokenizer.bos_token_id if adds_start_token else None
    chat = None
    if tokenizer.chat_template:
        chat = derive_chat(tokenizer, tokenizer.bos_token if adds_start_token else "")

    stops = _stop_tokens(source, tokenizer, chat)
    if not stops:
        raise UserError(
            f"{model_name} has no end-of-sequence token, and LiteRT-LM needs one. Set eos_token_id "
            "in generation_config.json."
        )
    return TextFormat(tokenizer, start, stops, chat)


def tokenizer_json(text: TextFormat) -> bytes:
    """Return the `tokenizer.json` that transformers runs, made fit to decode a token at a time."""
    content = json.loads(text.tokenizer.backend_tokenizer.to_str())
    content["truncation"] = None
    content["padding"] = None
    content["decoder"] = _keeping_leading_spaces(content["decoder"])
    return json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode()


def sentencepiece_model(source: Source) -> Any:
    """Return the model's parsed SentencePiece `tokenizer.model`, or None if it has none.

    Llama 3 keeps a file of another format under the same name, which counts as none.
    """
    path = source.side_files().get("tokenizer.model")
    if path is None:
        return None
    try:
        model = ModelProto.FromString(path.read_bytes())
    except DecodeError:
        return None
    return model if model.pieces else None


def sentencepiece_bytes(source: Source, text: TextFormat) -> bytes:
    """Return the model's SentencePiece file, changed so that it finds chat markers in text.

    SentencePiece never finds a control token in text, and lacks tokens that were added later. Chat
    markers are often one or the other, so they become user-defined pieces.
    """
    model = sentencepiece_model(source)
    user_defined = ModelProto.SentencePiece.USER_DEFINED
    for token in range(len(model.pieces), _usable_vocab_size(source, text.tokenizer)):
        model.pieces.add(piece=text.piece(token), type=user_defined)

    chat_text = text.chat.fixed_text if text.chat else ""
    for piece in model.pieces:
        if piece.type == ModelProto.SentencePiece.CONTROL and piece.piece in chat_text:
            piece.type = user_defined
    return bytes(model.SerializeToString())


def _stop_tokens(source: Source, tokenizer: Any, chat: Chat | None) -> list[int]:
    """Return the ids that end generation: the config's, the tokenizer's and the chat format's."""
    generation_file = source.side_files().get("generation_config.json")
    generation_config = read_json(generation_file) if generation_file else {}
    declared = generation_config.get("eos_token_id", source.config_json.get("eos_token_id"))

    stops: set[Any] = set(declared) if isinstance(declared, list) else {declared}
    stops.add(tokenizer.eos_token_id)
    if chat:
        for spelling, token in special_tokens(tokenizer).items():
            if spelling in chat.model_suffix:
                stops.add(token)

    # This also drops the None of a config or tokenizer that declares no such token.
    usable_tokens = range(_usable_vocab_size(source, tokenizer))
    return sorted(token for token in stops if token in usable_tokens)


def _usable_vocab_size(source: Source, tokenizer: Any) -> int:
    """Return the number of tokens that both the tokenizer and the embedding have.

    Embeddings are often padded, and Gemma 3 1B has no row for its image token.
    """
    return min(len(tokenizer), source.arch.vocab_size)


def _keeping_leading_spaces(decoder: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return a tokenizer's decoder without the steps that drop a text's leading space.

    The runtime decodes one token at a time, so those steps would drop the space before every word.
    """
    if not decoder:
        return decoder
    if decoder["type"] == "Sequence":
        steps = [step for step in decoder["decoders"] if step["type"] != "Strip"]
        return {**decoder, "decoders": [_keeping_leading_spaces(step) for step in steps]}
    if decoder["type"] == "Metaspace":
        return {**decoder, "prepend_scheme": "never"}
    return decoder
