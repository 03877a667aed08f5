"""A run's calibration input: tokenizing the text, checking it, and storing it privately."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load_file

from distquant import data
from distquant.base.files import atomic, checksum, restrict, safe_permissions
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
_OWNER_ONLY = 0o700
_PERMISSION_BITS = 0o777

Rows = list[list[int]]  # Each row is a list of token ids.


@dataclass(frozen=True)
class Calibration:
    """What a job calibrates on: rows of tokens, or channel maxima from --act-scales."""

    record: CalibrationRecord
    rows: Rows
    maxima: Tensors | None = None
    # These are the files that the text came from. None means a place that may be private.
    origins: tuple[Path, ...] | None = ()

    @cached_property
    def distinct_tokens(self) -> int:
        return len(set().union(*self.rows))

    @property
    def has_variety(self) -> bool:
        """Whether there is text, with enough distinct tokens to fit scales or codes to."""
        return self.distinct_tokens >= FEWEST_DISTINCT_TOKENS

    def batches(self) -> list[Batch]:
        """Split the rows into micro-batches. Imported maxima have none."""
        if not self.rows:
            return []
        return make_batches(self.rows, self.record.settings["batch_size"], self.record.batch_tokens)


def calibration_for(
    run: Run, config: QuantizeConfig, source: Source, plans: list[Plan]
) -> Calibration:
    """Return the calibration that a config asks for.

    The run's stored tokens stand in for a data set on the hub. A local file is always tokenized
    again, because it may have been edited.
    """
    if config.act_scales:
        return _import_maxima(Path(config.act_scales), source, plans)

    options = group(config, DataOptions)
    settings = data.token_settings(options)
    is_same_model = run.model is not None and run.model.fingerprint == source.fingerprint
    earlier = run.calibration if is_same_model else None
    is_same_data = earlier is not None and earlier.settings == settings
    if is_all_on_the_hub(options) and is_same_data and not run.missing_or_damaged([TOKENS]):
        return replace(stored_calibration(run, source, []), origins=data.origins(options))

    options = fit_to_context_length(options, source)
    tokenizer = source.tokenizer(config.trust_remote_code)
    rows = data.calibration_rows(options, tokenizer, source.arch.vocab_size)
    check_tokens(rows, source)

    batch_tokens = usual_batch_tokens(source.expert_share)
    if earlier is not None:
        # Another release may have batched the same text differently. Its statistics stay valid
        # only with its micro-batches.
        earlier_batches = make_batches(rows, options.batch_size, earlier.batch_tokens)
        if digest(earlier_batches) == earlier.digest:
            batch_tokens = earlier.batch_tokens

    record = CalibrationRecord(
        settings=settings,
        digest=digest(make_batches(rows, options.batch_size, batch_tokens)),
        samples=len(rows),
        tokens=sum(len(row) for row in rows),
        batch_tokens=batch_tokens,
    )
    return Calibration(record, rows, origins=data.origins(options))


def is_all_on_the_hub(options: DataOptions) -> bool:
    """Tell whether all the text comes from the hub, so that no local edit can have changed it."""
    return all(data.is_on_the_hub(source.data) for source in data.resolved_sources(options))


def _import_maxima(file: Path, source: Source, plans: list[Plan]) -> Calibration:
    """Make a calibration from the file that --act-scales names."""
    maxima = act_scales.read_act_scales(file, source.arch, plans)
    settings = {"act_scales": str(file.resolve())}
    record = CalibrationRecord(settings, checksum(file), samples=0, tokens=0)
    return Calibration(record, rows=[], maxima=maxima, origins=(file,))


def stored_calibration(run: Run, source: Source, plans: list[Plan]) -> Calibration:
    """Load the run's own calibration. Imported maxima are checked against what `plans` need."""
    record = run.calibration
    if record is not None and record.imported and not run.missing_or_damaged([ACT_SCALES]):
        maxima = act_scales.read_act_scales(run.folder / ACT_SCALES, source.arch, plans)
        return Calibration(record, rows=[], maxima=maxima)
    if record is None or run.missing_or_damaged([TOKENS]):
        raise UserError(
            f"This recipe needs statistics, and {run.folder} has none that are intact. Run "
            "`distquant quantize` with it and --data, into the same folder."
        )

    stored = load_file(run.folder / TOKENS)
    rows = stored["tokens"].split(stored["lengths"].tolist())
    return Calibration(record, [row.tolist() for row in rows])


def fit_to_context_length(options: DataOptions, source: Source) -> DataOptions:
    """Lower `seq_len` to the model's context length if it is longer, with a warning."""
    limit = source.arch.max_positions
    if options.seq_len <= limit:
        return options
    log.warning("The model has %d positions, so --seq-len is lowered to that.", limit)
    return replace(options, seq_len=limit)


def check_tokens(rows: Rows, source: Source) -> None:
    """Refuse token ids that lie beyond the model's embedding."""
    largest_token = max(max(row) for row in rows)
    if largest_token >= source.arch.vocab_size:
        raise UserError(
            f"The tokenizer gave token {largest_token}, but the model has {source.arch.vocab_size} "
            "embeddings. Use the tokenizer that belongs to these weights."
        )


def check_variety(calibration: Calibration, plan: Plan) -> None:
    """Refuse to fit scales or codes to a text with very few distinct tokens.

    A text like "Hello world" would give a model with hundreds of times the usual error.
    """
    is_fitted = plan.has_static_inputs or plan.kv_cache or plan.method.needs_text or plan.max_size
    if not (is_fitted or plan.stores_importance) or not calibration.rows:
        return
    if not calibration.has_variety:
        raise UserError(
            f"The calibration text has only {calibration.distinct_tokens} distinct tokens, and "
            f"fitting `{plan.describe()}` takes {FEWEST_DISTINCT_TOKENS} at the very least. Give "
            "more text or another --column, or use a recipe that needs none, such as fp8-dynamic "
            "or w8."
        )


def save_inputs(run: Run, calibration: Calibration, source: Source) -> None:
    """Store the calibration's tokens in the run. Imported maxima are stored as its statistics."""
    run.calibration = calibration.record
    guard(run, CALIBRATION, calibration)
    for name in (SNAPSHOTS, BACKWARD):
        if (run.folder / name).exists():
            guard(run, name, calibration)

    if calibration.maxima is None:
        _save_tokens(run, calibration.rows)
        return
    for position in range(source.arch.blocks + 1):
        statistics = act_scales.to_statistics(calibration.maxima, source.arch, position)
        save_tensors(run.folder / statistics_file(position), statistics.to_tensors())
        run.list_file(statistics_file(position))


def _save_tokens(run: Run, rows: Rows) -> None:
    """Store the rows end to end, with the length of each."""
    tokens = []
    for row in rows:
        tokens.extend(row)
    tensors = {
        "tokens": torch.tensor(tokens, dtype=torch.int32),
        "lengths": torch.tensor([len(row) for row in rows], dtype=torch.int32),
    }
    save_tensors(run.folder / TOKENS, tensors)
    run.list_file(TOKENS)


def guard(run: Run, name: str, calibration: Calibration) -> None:
    """Create the run's subfolder `name`, readable only by those who can read the text."""
    guard_folder(run.folder / name, calibration.origins, like=run.folder / CALIBRATION)


def guard_folder(folder: Path, origins: tuple[Path, ...] | None, like: Path | None = None) -> None:
    """Create a folder, and make it no more readable than the text files in `origins`.

    Tokens, sampled activations and hidden states can all be decoded to the text. The mode starts
    from that of the folder `like`, if one is given. Files then take their modes from the folder.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if origins is None:
        restrict(folder, _OWNER_ONLY)
        return

    mode = (like or folder).stat().st_mode & _PERMISSION_BITS
    for origin in origins:
        mode &= safe_permissions(origin, folder)
    restrict(folder, mode)


def save_act_scales(run: Run, calibration: Calibration, source: Source) -> None:
    """Write the run's `act_scales.pt`, from the imported maxima or else from its statistics."""
    scales = calibration.maxima or act_scales.from_statistics(run.folder, source.arch)
    # Given a file object, torch records no file name in the archive.
    with atomic(run.folder / ACT_SCALES, guarded=True) as path, path.open("wb") as file:
        torch.save(scales, file)
    run.list_file(ACT_SCALES)
