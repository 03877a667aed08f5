"""Test texts as tokens, stored in a run or a sweep so that nodes with no network can score."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from distquant.base.files import atomic, json_text, read_json
from distquant.base.paths import TEXTS
from distquant.errors import UserError
from distquant.quant.batches import digest
from distquant.quant.questions import ScoredBatch, window_batches
from distquant.store.calibration import Rows, guard_folder
from distquant.store.run import content_digest
from distquant.store.scores import ScoredText

_DIGEST_LENGTH = 16  # A stored text's folder is named with this much of its digest.


@dataclass(frozen=True)
class Text:
    """A test text, as windows of one model's tokens. All windows have the same length."""

    name: str
    settings: dict[str, Any]  # These are its data options.
    windows: Rows
    # If the text has chats, this has 1 for each token of a window that is scored, and otherwise 0.
    replies: Rows | None = None

    @cached_property
    def batches(self) -> list[ScoredBatch]:
        return window_batches(self.windows, self.replies, self.settings["batch_size"])

    @cached_property
    def digest(self) -> str:
        of_tokens = digest(self.batches)
        return content_digest([of_tokens, self.replies]) if self.replies else of_tokens

    @cached_property
    def summary(self) -> ScoredText:
        return ScoredText(
            tokens=content_digest([self.windows, self.replies] if self.replies else self.windows),
            settings=self.settings,
            windows=len(self.windows),
            seq_len=len(self.windows[0]),
            replies_only=self.replies is not None,
        )


def save_text(folder: Path, key: str, text: Text, origins: tuple[Path, ...] | None) -> None:
    """Store a text in a run or a sweep, no more readable than the files that it came from.

    `key` identifies the data options and the model that gave these tokens.
    """
    text_folder = folder / TEXTS / f"{key}-{text.digest[:_DIGEST_LENGTH]}"
    guard_folder(text_folder, origins)
    with atomic(text_folder / "text.json", guarded=True) as path:
        path.write_text(json_text(asdict(text)), encoding="utf-8")


def load_text(folder: Path, key: str = "*", digest: str = "*") -> Text | None:
    """Find a stored text by its key or its digest. Return None if there is no intact one."""
    pattern = f"{TEXTS}/{key}-{digest[:_DIGEST_LENGTH]}/text.json"
    for path in sorted(folder.glob(pattern)):
        with suppress(UserError, TypeError, KeyError):  # A damaged file is passed over.
            text = Text(**read_json(path))
            if path.parent.name.endswith(text.digest[:_DIGEST_LENGTH]):
                return text
    return None
