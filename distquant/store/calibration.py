"""A run's calibration: choosing its text, and keeping its tokens and `act_scales.pt`."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load_file

from distquant import data
from distquant.base.files import atomic, checksum, readers_of, restrict
from distquant.base.paths import (
    ACT_SCALES,
    BACKWARD,
    CALIBRATION,
    SNAPSHOTS,
    TOKENS,
    statistics_file,
)
from distquant.base.tensorfile import save_tensors
from distquant.config import DataOptions, QuantizeConfig, group
from distquant.errors import UserError
from distquant.model.layout import Tensors
from distquant.model.source import Source
from distquant.quant.batches import Batch, digest, make_batches, usual_batch_tokens
from distquant.quant.plan import Plan
from distquant.store import act_scales
from distquant.store.run import CalibrationRecord, Run

log = logging.getLogger(__name__)

FEWEST_DISTINCT_TOKENS = 32

Rows = list[list[int]]


@dataclass(frozen=True)
class Calibration:
    record: CalibrationRecord
    rows: Rows
    maxima: Tensors | None = None  # from --act-scales, in place of rows
    # The files that the rows came from. None: from a place that may be private.
    origins: tuple[Path, ...] | None = ()

    @cached_property
    def distinct_tokens(self) -> int:
        return len({token for row in self.rows for token in row})

    def batches(self) -> list[Batch]:
        if not self.rows:
            return []
        return make_batches(self.rows, self.record.settings["batch_size"], self.record.batch_tokens)


def calibration_for(
    run: Run, config: QuantizeConfig, source: Source, plans: list[Plan]
) -> Calibration:
    """Tokenize the text, unless the run has it. A local file is read again: it may be edited."""
    if config.act_scales:
        return _imported(Path(config.act_scales), source, plans)
    options = group(config, DataOptions)
    settings = data.settings_of(options)
    on_the_hub = all(data.is_on_the_hub(each.data) for each in data.sources_of(options))
    same_data = run.calibration and run.calibration.settings == settings
    same_model = run.model and run.model.fingerprint == source.fingerprint
    if on_the_hub and same_data and same_model and not run.lacks([TOKENS]):
        return replace(stored_calibration(run, source, []), origins=data.origins(options))
    options = within_positions(options, source)
    tokenizer = source.tokenizer(config.trust_remote_code)
    rows = data.calibration_rows(options, tokenizer, source.arch.vocab_size)
    check_tokens(rows, source)
    size, held = usual_batch_tokens(source.expert_share), run.calibration
    if (
        held
        and same_model
        and held.digest == digest(make_batches(rows, options.batch_size, held.batch_tokens))
    ):
        size = held.batch_tokens  # another release's, which the run's statistics were summed by
    batches = make_batches(rows, options.batch_size, size)
    record = CalibrationRecord(settings, digest(batches), len(rows), sum(map(len, rows)), size)
    return Calibration(record, rows, origins=data.origins(options))


def _imported(file: Path, source: Source, plans: list[Plan]) -> Calibration:
    maxima = act_scales.read_act_scales(file, source.arch, plans)
    record = CalibrationRecord({"act_scales": str(file.resolve())}, checksum(file), 0, 0)
    return Calibration(record, [], maxima, (file,))


def stored_calibration(run: Run, source: Source, plans: list[Plan]) -> Calibration:
    if run.calibration and run.calibration.imported and not run.lacks([ACT_SCALES]):
        maxima = act_scales.read_act_scales(run.folder / ACT_SCALES, source.arch, plans)
        return Calibration(run.calibration, [], maxima)
    if run.calibration is None or run.lacks([TOKENS]):
        raise UserError(
            f"This recipe needs statistics, and {run.folder} has none that are intact. Run "
            "`distquant quantize` with it and --data, into the same folder."
        )
    stored = load_file(run.folder / TOKENS)
    rows = [row.tolist() for row in stored["tokens"].split(stored["lengths"].tolist())]
    return Calibration(run.calibration, rows)


def within_positions(options: DataOptions, source: Source) -> DataOptions:
    limit = source.arch.max_positions
    if options.seq_len <= limit:
        return options
    log.warning("The model has %d positions, so --seq-len is lowered to that.", limit)
    return replace(options, seq_len=limit)


def check_tokens(rows: Rows, source: Source) -> None:
    if (largest := max(map(max, rows))) >= source.arch.vocab_size:
        raise UserError(
            f"The tokenizer gave token {largest}, but the model has {source.arch.vocab_size} "
            "embeddings. Use the tokenizer that belongs to these weights."
        )


def check_variety(calibration: Calibration, plan: Plan) -> None:
    """Text like "Hello world" would give a model with hundreds of times the usual error."""
    distinct = calibration.distinct_tokens
    fitted = plan.has_static_inputs or plan.kv_cache or plan.method.needs_text or plan.max_size
    if fitted and calibration.rows and distinct < FEWEST_DISTINCT_TOKENS:
        raise UserError(
            f"The calibration text has only {distinct} distinct tokens, and fitting "
            f"`{plan.describe()}` takes {FEWEST_DISTINCT_TOKENS} at the very least. Give more text "
            "or another --column, or use a recipe that needs none, such as fp8-dynamic or w8."
        )


def save_inputs(run: Run, calibration: Calibration, source: Source) -> None:
    """Keep the tokens, or else turn a file of maxima into the run's statistics."""
    run.calibration = calibration.record
    guard(run, CALIBRATION, calibration)
    for name in (name for name in (SNAPSHOTS, BACKWARD) if (run.folder / name).exists()):
        guard(run, name, calibration)
    if calibration.maxima is None:
        tokens = torch.tensor([t for row in calibration.rows for t in row], dtype=torch.int32)
        lengths = torch.tensor([len(row) for row in calibration.rows], dtype=torch.int32)
        files = {TOKENS: {"tokens": tokens, "lengths": lengths}}
    else:
        files = {
            statistics_file(i): act_scales.to_statistics(
                calibration.maxima, source.arch, i
            ).to_tensors()
            for i in range(source.arch.blocks + 1)
        }
    for name, tensors in files.items():
        save_tensors(run.folder / name, tensors)
        run.list_file(name)


def guard(run: Run, name: str, calibration: Calibration) -> None:
    guard_folder(run.folder / name, calibration.origins, run.folder / CALIBRATION)


def guard_folder(folder: Path, origins: tuple[Path, ...] | None, like: Path | None = None) -> None:
    """Make a folder no more readable than the text: tokens, sampled activations and hidden states
    can all be decoded to it. Files then take their modes from the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    bits = 0o700 if origins is None else (like or folder).stat().st_mode & 0o777
    for origin in origins or ():
        bits &= readers_of(origin, folder)
    restrict(folder, bits)


def save_act_scales(run: Run, calibration: Calibration, source: Source) -> None:
    scales = calibration.maxima or act_scales.from_statistics(run.folder, source.arch)
    # Through a file object, torch records no file name in the archive.
    with atomic(run.folder / ACT_SCALES, guarded=True) as path, path.open("wb") as file:
        torch.save(scales, file)
    run.list_file(ACT_SCALES)
