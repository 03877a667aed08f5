"""Test texts as tokens, kept in a run or a sweep for nodes with no network."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from distquant.base.files import atomic, json_text, read_json
from distquant.base.paths import TEXTS
from distquant.errors import UserError
from distquant.quant.batches import Batch, digest, make_batches
from distquant.store.calibration import Rows, guard_folder
from distquant.store.run import content_digest
from distquant.store.scores import ScoredText


@dataclass(frozen=True)
class Text:
    """A test text, as one model's tokens."""

    name: str
    settings: dict[str, Any]  # its data options
    windows: Rows

    @cached_property
    def batches(self) -> list[Batch]:
        return make_batches(self.windows, self.settings["batch_size"])

    @cached_property
    def digest(self) -> str:
        return digest(self.batches)

    @cached_property
    def summary(self) -> ScoredText:
        tokens = content_digest(self.windows)
        return ScoredText(tokens, self.settings, len(self.windows), len(self.windows[0]))


def keep_text(folder: Path, key: str, text: Text, origins: tuple[Path, ...] | None) -> None:
    """Store a text, no more readable than its `origins`. `key` says what was asked for."""
    place = folder / TEXTS / f"{key}-{text.digest[:16]}"
    guard_folder(place, origins)
    with atomic(place / "text.json", guarded=True) as path:
        path.write_text(json_text(asdict(text)), encoding="utf-8")


def kept_text(folder: Path, key: str = "*", digest: str = "*") -> Text | None:
    for path in sorted(folder.glob(f"{TEXTS}/{key}-{digest[:16]}/text.json")):
        with suppress(UserError, TypeError, KeyError):  # one that is damaged is read again
            text = Text(**read_json(path))
            if path.parent.name.endswith(text.digest[:16]):
                return text
    return None
