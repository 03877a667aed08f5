"""Telling our lines of a model card from the user's, so that ours can be rewritten and theirs kept.

Each of our parts lies between two HTML comments, and the second lists a short digest of each line
that we wrote. A YAML comment in the metadata does the same for its entries. Whatever has no digest
there is the user's, even inside one of our parts.
"""

import hashlib
import re
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import partial
from typing import Any

import yaml

_METADATA = re.compile(r"\A---\n(?P<yaml>.*?)^---\n", re.DOTALL | re.MULTILINE)
_METADATA_MARK = "# Entries by distquant:"
_PART = re.compile(
    r"^<!-- distquant:begin (?P<name>\w+) -->\n(?P<text>.*?)"
    r"^<!-- distquant:end (?P=name)(?P<digests>[ 0-9a-f]*) -->$\n?",
    re.DOTALL | re.MULTILINE,
)
# This matches the start of a row of scores: its KL, both perplexities and its agreement.
_FIGURES = re.compile(r"\| *\d+\.\d{4}(?:[^|\n]*\|){4}")

# Release 121e7bb marked no parts, and ended a card with a hash of all the text before it.
_SIGNATURE = re.compile(r"^<!-- distquant (?P<hash>[0-9a-f]{16}) -->$\n?", re.MULTILINE)
# In such a card, or where the user has deleted the marks, our text is known by its wording. That
# way no old score is left beside new weights. A pattern must never match a line of the user's.
_SCHEME = r"(W\dA\d+|(MX|NV)?FP\d\S*?|b?float\d+)(, .*)?"
_WORDING = {
    "summary": (
        r"# `.*` in \S+",
        rf"# `.*`( \([\d.]+[KMB]\))?( \+ LoRA)? in {_SCHEME}(?=\n+Quantized by distquant)",
        r"Quantized by distquant \d.*",
        r"- \*\*(Recipe( \d+)?|Quantized|In b?float\d+|Calibration):\*\* .*",
        rf"- \*\*{_SCHEME}:\*\* \w+ weights with a scale .*, and \w+ activations.*",
        r"- \*\*Size:\*\* .* of weights, from the source's .*",
        r"## Where it runs\n+(- \*\*(transformers|vLLM|SGLang|TensorRT-LLM):\*\* .*\n+)*"
        r"The limits on GPUs were read .*",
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
    """Our share of a card: entries for its metadata, and parts in Markdown."""

    metadata: dict[str, Any]
    parts: dict[str, str]  # The keys are those of `_WORDING`.

    def text(self) -> str:
        """Return a whole new card, with our marks."""
        parts = "\n".join(mark_part(name, text) for name, text in self.parts.items())
        return f"{_format_metadata(self.metadata, [])}\n{parts}"


NO_CARD = Card({}, dict.fromkeys(_WORDING, ""))


def mark_part(name: str, text: str) -> str:
    """Enclose one of our parts in its two comments."""
    digests = " ".join(_line_digest(line) for line in text.splitlines() if line.strip())
    return f"<!-- distquant:begin {name} -->\n\n{text}\n\n<!-- distquant:end {name} {digests} -->\n"


def with_card(old: str, card: Card) -> str | None:
    """Replace our share of an old card with `card`. Return None if none of the old one is ours."""
    old = _add_missing_marks(old)
    metadata = _METADATA.match(old)
    entries = _split_entries(metadata["yaml"]) if metadata else []
    body = old[metadata.end() :] if metadata else old

    marks = [entry for entry in entries if entry.startswith(_METADATA_MARK)]
    if not marks and not _part_names(old):
        return None
    our_digests = set()
    for mark in marks:
        our_digests.update(mark.removeprefix(_METADATA_MARK).split())
    user_entries = [
        entry for entry in entries if entry not in marks and _line_digest(entry) not in our_digests
    ]
    return _format_metadata(card.metadata, user_entries) + _replace_parts(body, card.parts)


def with_part(old: str, name: str, text: str) -> str | None:
    """Rewrite one of our parts in an old card. Return None if the user has removed that part."""
    old = _add_missing_marks(old)
    if name not in _part_names(old):
        return None
    return _replace_parts(old, {name: text})


def _part_names(card: str) -> set[str]:
    """Return the names of the parts that are marked in a card."""
    return {part["name"] for part in _PART.finditer(card)}


def _replace_parts(card: str, new_parts: dict[str, str]) -> str:
    return _PART.sub(partial(_replace_part, new_parts), card)


def _replace_part(new_parts: dict[str, str], old_part: re.Match[str]) -> str:
    """Return the new text for one marked part, with the user's lines moved out of it.

    Their lines that came before all of ours go before the part, and the rest go after it. A part
    whose new text is empty is removed.
    """
    name = old_part["name"]
    if name not in new_parts:
        return old_part[0]
    lines = old_part["text"].splitlines()
    ours = _our_line_numbers(lines, old_part["digests"].split())
    first = min(ours, default=len(lines))

    user_lines_before = lines[:first]
    user_lines_after = [lines[number] for number in range(first, len(lines)) if number not in ours]
    new_text = mark_part(name, new_parts[name]) if new_parts[name] else ""
    paragraphs = ("\n".join(user_lines_before), new_text, "\n".join(user_lines_after))
    return "\n".join(text.strip("\n") + "\n" for text in paragraphs if text.strip())


def _our_line_numbers(lines: list[str], our_digests: list[str]) -> set[int]:
    """Find which lines of a part we wrote, given the digests that its closing comment lists."""
    numbers = [number for number, line in enumerate(lines) if line.strip()]
    digests = [_line_digest(lines[number]) for number in numbers]

    # The lines are matched in order, since the user's may repeat ours, such as a code fence.
    ours = set()
    matcher = SequenceMatcher(a=digests, b=our_digests, autojunk=False)
    for start, _, length in matcher.get_matching_blocks():
        ours.update(numbers[start : start + length])

    # Rows that the user has sorted or copied are scores of the old weights all the same.
    for number, digest in zip(numbers, digests, strict=True):
        if _FIGURES.match(lines[number]) and digest in our_digests:
            ours.add(number)
    return ours


def _line_digest(text: str) -> str:
    """Hash a line or a metadata entry, ignoring the spaces and dashes that a formatter may add.

    A row of scores is hashed by its figures alone. So it is still known as ours if the user renames
    its text, and never outlives the weights.
    """
    figures = _FIGURES.match(text)
    if figures:
        text = figures[0]
    return _sha256(re.sub(r"[\s-]", "", text))[:4]


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def _split_entries(metadata: str) -> list[str]:
    """Split YAML at its top-level keys and comments. Entries stay text, just as they were typed."""
    return [entry for entry in re.split(r"(?m)^(?=[^\s-])", metadata) if entry.strip()]


def _format_metadata(ours: dict[str, Any], user_entries: list[str]) -> str:
    """Write a card's metadata: the user's entries, then ours for the keys that they haven't set."""
    user_keys = {entry.partition(":")[0].strip("\"' ") for entry in user_entries}
    our_entries = [
        yaml.safe_dump({key: value}, allow_unicode=True)
        for key, value in ours.items()
        if key not in user_keys
    ]
    text = "".join(user_entries + our_entries)
    if our_entries:
        text += _metadata_mark(our_entries)
    return f"---\n{text}---\n" if text else ""


def _metadata_mark(entries: list[str]) -> str:
    """Return the YAML comment that marks these entries as ours."""
    digests = " ".join(_line_digest(entry) for entry in entries)
    return f"{_METADATA_MARK} {digests}\n"


def _add_missing_marks(card: str) -> str:
    """Mark those of our parts that have no marks, finding their lines by their wording."""
    card = _replace_signature(card)
    for name in _WORDING.keys() - _part_names(card):
        pattern = re.compile(rf"^({'|'.join(_WORDING[name])})$\n*", re.MULTILINE)
        matches = list(pattern.finditer(card))
        if not matches:
            continue
        # Our lines are gathered where the first one was, and any of the user's follow them.
        our_text = "".join(match[0] for match in matches).rstrip("\n")
        start = matches[0].start()
        user_text = pattern.sub("", card[start:])
        card = f"{card[:start]}{mark_part(name, our_text)}\n{user_text}"
    return card


def _replace_signature(card: str) -> str:
    """Remove the signature of a card by release 121e7bb, and mark our metadata in its place."""
    signature = _SIGNATURE.search(card)
    if signature is None:
        return card
    signed_text = card[: signature.start()]
    card = signed_text + card[signature.end() :]
    metadata = _METADATA.match(card)
    if metadata is None:
        return card

    our_entries = _split_entries(metadata["yaml"])
    if not _sha256(signed_text).startswith(signature["hash"]):
        # The user has edited the card, so any entry may be theirs. Only this one is taken back,
        # since it would be wrong for an export that transformers can't load.
        our_entries = [entry for entry in our_entries if entry == "library_name: transformers\n"]
    end = metadata.end("yaml")
    return card[:end] + _metadata_mark(our_entries) + card[end:]
