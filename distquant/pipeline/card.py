"""The model card of an export for servers. It is published, so it names nothing of this machine.

A card has three parts of ours: a summary (`card_summary.py`), the scores (`card_scores.py`), and
how to use it. It is the user's to edit, so the export's record doesn't list it, and `card_marks.py`
tells our lines from theirs.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from distquant.base.files import atomic, folder_bytes
from distquant.base.paths import CARD
from distquant.config import NumberOptions, QuantizeConfig
from distquant.config.arguments import as_command
from distquant.pipeline.card_marks import NO_CARD, Card, mark_part, with_card, with_part
from distquant.pipeline.card_scores import scores_part
from distquant.pipeline.card_summary import card_metadata, summary_part
from distquant.pipeline.card_text import code_block, hub_id, public_data_options
from distquant.quant.keep_float import auto_count
from distquant.store.result import Result
from distquant.store.run import Run
from distquant.store.scores import Score
from distquant.writers import writer_for
from distquant.writers.consumers import Support, assess_support
from distquant.writers.request import Export

CARD_BYTES = 6000  # A size budget leaves this much for the card.
_THIS_MODEL = Path("THIS_MODEL")  # The card's commands have this in place of the export's path.


@dataclass(frozen=True)
class ExportCard:
    """All that an export's card is made from, but for the export's files, which give its size."""

    run: Run
    export: Export
    result: Result
    numbers: NumberOptions  # The card's `quantize` command repeats these options.

    def compose(self, folder: Path) -> Card:
        """Write our metadata and parts for the export whose files are in `folder`."""
        support = assess_support(self.export.target, self.export.plan, self.result.source)
        parts = {
            "summary": summary_part(self.run, self.result, support, folder),
            "scores": scores_part([]),
            "usage": self._usage_part(support),
        }
        return Card(card_metadata(self.result, support, folder), parts)

    def _usage_part(self, support: Support) -> str:
        """Give the commands that serve the export, score it on tasks, and make it again."""
        paragraphs = [
            "## Using it",
            f"`{_THIS_MODEL}` is this folder, or its id on the hub.",
            code_block(support.lines(_THIS_MODEL)),
            *support.notes,
        ]
        lm_eval = support.lm_eval(_THIS_MODEL)
        if lm_eval:
            paragraphs += ["To score it on tasks:", code_block([lm_eval])]
        paragraphs += ["## Making it again", code_block(self._commands_to_remake())]
        return "\n\n".join(paragraphs)

    def _commands_to_remake(self) -> list[str]:
        """Return the commands that make the same export, with placeholders for private paths."""
        run = self.run
        assert run.model is not None
        plan = self.export.plan
        options = dict(vars(self.numbers))
        used_text = plan.needs_statistics or auto_count(self.numbers.keep_float)
        if used_text and run.calibration:
            options.update(public_data_options(run.calibration.settings))

        is_asymmetric = "asymmetric" in self.export.layout_used
        model_id = hub_id(self.result.source.location)
        config = QuantizeConfig(
            model=model_id or "MODEL",
            revision=run.model.revision if model_id else None,
            out="RUN",
            dtype=run.model.dtype,
            rotate=run.model.rotated,
            export=(self.export.target,),
            asymmetric=is_asymmetric,
            **options,
        )
        commands = [as_command("quantize", config)]

        # Floats in another dtype than the run's take a second command.
        if plan.dtype:
            words = ["distquant", "export", "RUN"]
            if self.export.target != "hf":
                words += ["--to", self.export.target]
            if is_asymmetric:
                words.append("--asymmetric")
            commands.append(shlex.join([*words, "--dtype", plan.dtype]))
        return commands


def card_for(run: Run, export: Export, result: Result, numbers: NumberOptions) -> ExportCard | None:
    """Prepare an export's card. A target that no server loads has none."""
    if not writer_for(export.target).servers:
        return None
    return ExportCard(run, export, result, numbers)


def write_card(folder: Path, old_folder: Path, card: ExportCard | None) -> None:
    """Write a new export's card, keeping all that the user has added to the one in `old_folder`."""
    ours = card.compose(folder) if card else NO_CARD
    if not (old_folder / CARD).is_file():
        if card:
            (folder / CARD).write_bytes(_encode(ours.text()))
        return

    merged = with_card(_read_card(old_folder), ours)
    if merged is None:  # The old card is entirely the user's.
        (folder / CARD).write_bytes((old_folder / CARD).read_bytes())
    elif merged.strip():
        (folder / CARD).write_bytes(_encode(merged))


def show_scores(folder: Path, scores: Sequence[Score], max_size: int | None) -> None:
    """Rewrite the table on an export's card, with the newest of these scores for each text.

    If the export must stay within `max_size`, the oldest rows are left out until it does.
    """
    card_path = folder / CARD
    if not card_path.is_file():
        return
    newest_by_text = {}
    for score in sorted(scores, key=lambda score: score.scored_at):
        if score.scored_text:
            newest_by_text[score.scored_text.tokens] = score
    oldest_first = sorted(newest_by_text.values(), key=lambda score: score.scored_at)

    old_card = _read_card(folder)
    other_bytes = folder_bytes(folder) - card_path.stat().st_size
    for dropped in range(len(oldest_first) + 1):
        new_card = with_part(old_card, "scores", scores_part(oldest_first[dropped:]))
        if new_card is None:  # The user has removed the scores from the card.
            return
        content = _encode(new_card)
        if max_size is None or other_bytes + len(content) <= max_size:
            with atomic(card_path) as path:
                path.write_bytes(content)
            return


def bytes_for_first_score(score: Score) -> int:
    """Count the bytes that a first score adds to a card."""
    before = mark_part("scores", scores_part([]))
    after = mark_part("scores", scores_part([score]))
    return len(_encode(after)) - len(_encode(before))


def _read_card(folder: Path) -> str:
    """Read a card, keeping any bytes of the user's that are not UTF-8 for `_encode` to restore."""
    return (folder / CARD).read_text("utf-8-sig", errors="surrogateescape")


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
