"""Which lines of a model card are ours, so that they can be rewritten and the user's kept.

Each of our parts lies between two comments, and the second lists a short digest of each line that
we wrote. A comment in the metadata does the same for its entries. Whatever has no digest there is
the user's, even inside one of our parts.
"""

import hashlib
import re
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import partial
from typing import Any

import yaml

_METADATA = re.compile(r"\A---\n(.*?)^---\n", re.DOTALL | re.MULTILINE)
_METADATA_MARK = "# Entries by distquant:"
_PART = re.compile(
    r"^<!-- distquant:begin (?P<name>\w+) -->\n(?P<text>.*?)"
    r"^<!-- distquant:end (?P=name)(?P<digests>[ 0-9a-f]*) -->$\n?",
    re.DOTALL | re.MULTILINE,
)
_FIGURES = re.compile(r"\| *\d+\.\d{4}(?:[^|\n]*\|){4}")  # the start of a row of scores

# Release 121e7bb marked no parts, and a user may delete the marks. Our text is then known by its
# wording, so that no old score is left beside new weights.
_SIGNATURE = re.compile(r"^<!-- distquant ([0-9a-f]{16}) -->$\n?", re.MULTILINE)
_WORDING = {
    "summary": (
        r"# `.*` in \S+",
        r"Quantized by distquant \d.*",
        r"- \*\*(Recipe( \d+)?|Quantized|In b?float\d+|Calibration):\*\* .*",
    ),
    "scores": (
        r"## Scores(?=\n+(None yet\. `distquant|Against the float model))",
        r"None yet\. `distquant eval RUN` adds them\.",
        r"Against the float model, .* simulated\.",
        rf"\| *KL *\| *Perplexity *\| *Float perplexity .*\n\|[-| ]+(\n{_FIGURES.pattern}.*)+",
    ),
    "usage": (
        r"## Using it(?=\n+`THIS_MODEL`)",
        r"`THIS_MODEL` is this folder, or its id on the hub\.",
        r"(To score it on tasks:\n+)?```(\n.*THIS_MODEL.*|\nNo server is known to run it\.)+\n```",
        r"## Making it again\n+```(\ndistquant .*)+\n```",
    ),
}


@dataclass(frozen=True)
class Card:
    """Our share of a card."""

    metadata: dict[str, Any]
    parts: dict[str, str]  # Markdown, by the names in `_WORDING`

    def text(self) -> str:
        parts = "\n".join(marked(name, text) for name, text in self.parts.items())
        return f"{_metadata(self.metadata, [])}\n{parts}"


NO_CARD = Card({}, dict.fromkeys(_WORDING, ""))


def marked(name: str, text: str) -> str:
    digests = " ".join(_digest(line) for line in text.splitlines() if line.strip())
    return f"<!-- distquant:begin {name} -->\n\n{text}\n\n<!-- distquant:end {name} {digests} -->\n"


def with_card(old: str, card: Card) -> str | None:
    """Put `card` in the place of all that is ours in an old one. Return None if nothing is."""
    old = _with_marks(old)
    front = _METADATA.match(old)
    users_entries, had_ours = _users_entries(front[1] if front else "")
    if not had_ours and not _PART.search(old):
        return None
    body = _with_parts(old[front.end() :] if front else old, card.parts)
    return _metadata(card.metadata, users_entries) + body


def with_part(old: str, name: str, text: str) -> str | None:
    """Rewrite one part. Return None if the user has removed it."""
    old = _with_marks(old)
    return _with_parts(old, {name: text}) if name in _names(old) else None


def _names(card: str) -> set[str]:
    return {part["name"] for part in _PART.finditer(card)}


def _with_parts(card: str, parts: dict[str, str]) -> str:
    return _PART.sub(partial(_rewritten, parts), card)


def _rewritten(parts: dict[str, str], old: re.Match[str]) -> str:
    """The user's lines inside a part move out: those at its start before it, and others after."""
    name = old["name"]
    if name not in parts:
        return old[0]
    lines = old["text"].splitlines()
    filled = [number for number, line in enumerate(lines) if line.strip()]
    digests = [_digest(lines[number]) for number in filled]
    matcher = SequenceMatcher(a=digests, b=old["digests"].split(), autojunk=False)
    ours = {
        number
        for start, _, size in matcher.get_matching_blocks()
        for number in filled[start : start + size]
    }
    # Rows that the user has sorted or copied are scores of the old bytes all the same.
    listed = set(old["digests"].split())
    ours |= {n for n in filled if _FIGURES.match(lines[n]) and _digest(lines[n]) in listed}
    first = min(ours, default=len(lines))
    after = [line for number, line in enumerate(lines) if number > first and number not in ours]
    new = marked(name, parts[name]) if parts[name] else ""
    pieces = ("\n".join(lines[:first]), new, "\n".join(after))
    return "\n".join(piece.strip("\n") + "\n" for piece in pieces if piece.strip())


def _digest(text: str) -> str:
    """A formatter may pad a table. A row of scores goes by its figures, whatever it calls the
    text, since it must never outlive the weights."""
    figures = _FIGURES.match(text)
    essence = re.sub(r"[\s-]", "", figures[0] if figures else text)
    return hashlib.sha256(essence.encode(errors="surrogateescape")).hexdigest()[:4]


def _entries(metadata: str) -> list[str]:
    """Split YAML at its top-level keys and comments. As text, so the user's stay as typed."""
    return [entry for entry in re.split(r"(?m)^(?=[^\s-])", metadata) if entry.strip()]


def _users_entries(metadata: str) -> tuple[list[str], bool]:
    """Return the user's entries, and whether any were marked as ours."""
    entries = _entries(metadata)
    marks = [entry for entry in entries if entry.startswith(_METADATA_MARK)]
    ours = {digest for mark in marks for digest in mark.removeprefix(_METADATA_MARK).split()}
    return [e for e in entries if e not in marks and _digest(e) not in ours], bool(marks)


def _metadata(ours: dict[str, Any], users_entries: list[str]) -> str:
    """Where both have a key, the user's entry wins."""
    taken = {entry.partition(":")[0].strip("\"' ") for entry in users_entries}
    entries = [
        yaml.safe_dump({key: value}, allow_unicode=True)
        for key, value in ours.items()
        if key not in taken
    ]
    if entries:
        entries.append(_metadata_mark(entries))
    text = "".join([*users_entries, *entries])
    return f"---\n{text}---\n" if text else ""


def _metadata_mark(entries: list[str]) -> str:
    return f"{_METADATA_MARK} {' '.join(map(_digest, entries))}\n"


def _with_marks(card: str) -> str:
    """Mark those of our parts that have no marks."""
    if signature := _SIGNATURE.search(card):
        signed = card[: signature.start()]
        digest = hashlib.sha256(signed.encode(errors="surrogateescape")).hexdigest()
        card = signed + card[signature.end() :]
        if front := _METADATA.match(card):
            entries = _entries(front[1])
            if not digest.startswith(signature[1]):  # the user has edited the card
                entries = [entry for entry in entries if entry == "library_name: transformers\n"]
            card = card[: front.end(1)] + _metadata_mark(entries) + card[front.end(1) :]
    for name in _WORDING.keys() - _names(card):
        pattern = re.compile(rf"^({'|'.join(_WORDING[name])})$\n*", re.MULTILINE)
        if found := list(pattern.finditer(card)):
            text = "".join(match[0] for match in found).rstrip("\n")
            start = found[0].start()
            card = f"{card[:start]}{marked(name, text)}\n{pattern.sub('', card[start:])}"
    return card
