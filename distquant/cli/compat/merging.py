"""Converting a model into a folder that holds files of the user's, which stay.

Meta's script expects the user's `params.json` in its output folder, but `distquant convert` refuses
a folder with other people's files. So the export is written to a staging folder, and moved in.
"""

import shutil
from dataclasses import replace
from math import lcm
from pathlib import Path

from distquant.base.files import (
    checksum,
    copy_permissions,
    damaged_files,
    leaf_paths,
    read_json,
    write_json,
)
from distquant.base.paths import PARTIAL, RECORD
from distquant.cli import summary
from distquant.config import ConvertConfig, LayoutOptions, group
from distquant.errors import UserError
from distquant.model.formats.meta import params
from distquant.model.formats.meta.checklist import CHECKLIST, write_checklist
from distquant.model.formats.meta.params import PARAMS
from distquant.model.formats.meta.tokenizer import TOKENIZER
from distquant.model.source import Source
from distquant.pipeline import job
from distquant.pipeline.export_folder import (
    changes_from,
    export_provenance,
    read_record,
    refuse_edits,
)
from distquant.writers.request import plan_conversion

_STAGING = f".distquant{PARTIAL}"
_DEFAULT_MULTIPLE_OF = 256  # Meta's code assumes this if `params.json` has no `multiple_of`.


def convert_among_user_files(config: ConvertConfig, source: Source) -> str:
    """Run `distquant convert` into a folder that may hold the user's files. Return its summary."""
    folder = Path(config.out).resolve()
    staging = folder / _STAGING
    earlier_record = read_record(folder) if (folder / RECORD).is_file() else {"files": {}}
    edited = damaged_files(folder, earlier_record["files"])
    our_files = _replaceable_files(folder, list(earlier_record["files"]), edited)
    user_files = [
        name
        for name in leaf_paths(folder)
        if name not in our_files and not name.startswith(_STAGING)
    ]
    if not user_files and not staging.exists():
        return "\n".join(summary.describe_export(job.convert(config), []))

    export = plan_conversion(config.to, group(config, LayoutOptions), source)
    _check_user_files(folder, user_files, source, config.shards)
    edits_at_risk = []
    if earlier_record["files"] and not config.overwrite:
        if changes_from(earlier_record, export_provenance(export, source), source):
            raise UserError(
                f"{folder} holds another export. Pass --overwrite; your own files stay."
            )
        edits_at_risk = [name for name in edited if name in our_files]
    refuse_edits(folder, edits_at_risk)

    shutil.rmtree(staging, ignore_errors=True)
    written = job.convert(replace(config, out=str(staging)))
    try:
        # Only the new files can show whether an old one was edited, or merely cut short.
        refuse_edits(folder, edits_at_risk, staging)
    except UserError:
        shutil.rmtree(staging)
        raise

    for name in our_files:
        if (staging / name).exists():
            copy_permissions(folder / name, staging / name)
        (folder / name).unlink(missing_ok=True)
    kept = _move_export_in(staging, folder, user_files)
    notes = [f"Kept your {name}." for name in kept]
    return "\n".join(summary.describe_export(replace(written, folder=folder, reused=False), notes))


def _replaceable_files(folder: Path, exported: list[str], edited: list[str]) -> set[str]:
    """Return the files of an earlier export in `folder` that are still distquant's to replace.

    An edited `params.json` has become the user's, and so has a link under any name.
    """
    names = {RECORD, *exported}
    if PARAMS in edited:
        names.remove(PARAMS)
    return {name for name in names if not (folder / name).is_symlink()}


def _move_export_in(staging: Path, folder: Path, user_files: list[str]) -> list[str]:
    """Move an export from `staging` into `folder`, and remove `staging`.

    Where the user has a file of the same name as ours, theirs stays. Return those files' names.
    """
    record = read_record(staging)
    record["kept"] = user_files
    clashes = [name for name in user_files if name in record["files"]]
    for name in clashes:
        del record["files"][name]
    for name in record["files"]:
        (folder / name).parent.mkdir(exist_ok=True)
        (staging / name).rename(folder / name)

    # The checklist must hold the checksums of the user's files where they took the place of ours.
    if clashes and CHECKLIST in record["files"]:
        checklist = folder / CHECKLIST
        listed = [line.split()[1] for line in checklist.read_text().splitlines()]
        write_checklist(listed, checklist)
        record["files"][CHECKLIST] = checksum(checklist)

    write_json(folder / RECORD, record)
    shutil.rmtree(staging)
    return clashes


def _check_user_files(folder: Path, user_files: list[str], source: Source, shards: int) -> None:
    """Refuse any file of the user's that a loader would read, and that won't fit the weights."""

    def in_the_way(name: str, cause: str) -> UserError:
        return UserError(f"{folder / name} is in the way: {cause}. Move it.")

    if PARAMS in user_files:
        _check_params(folder / PARAMS, source, shards)
    for name in user_files:
        if name.endswith(".pth") and "/" not in name:
            raise in_the_way(name, "loaders take every .pth")
    if CHECKLIST in user_files:
        raise in_the_way(CHECKLIST, "it lists other weights")

    source_tokenizer = source.side_files().get(TOKENIZER)
    if source_tokenizer and TOKENIZER in user_files:
        user_tokenizer = folder / TOKENIZER
        if not user_tokenizer.is_file() or checksum(user_tokenizer) != checksum(source_tokenizer):
            raise in_the_way(TOKENIZER, "it is not this model's")


def _check_params(path: Path, source: Source, shards: int) -> None:
    """Refuse a `params.json` that doesn't describe these weights.

    Meta's code builds the model from that file, and would run wrong settings without an error.
    """
    arch = source.arch
    with_defaults = params.read_params(path)
    as_written = read_json(path)

    def require(setting: str, value: object, needed: object) -> None:
        if value != needed:
            raise UserError(
                f"{path} has {setting} {value}, but these weights need {needed}. Correct it, or "
                "remove it to have one derived."
            )

    multiple_of = as_written.get("multiple_of", _DEFAULT_MULTIPLE_OF)
    multiplier = as_written.get("ffn_dim_multiplier")
    if not _is_positive_number(multiple_of) or not _is_positive_number(multiplier or 1):
        raise UserError(
            f"{path} needs positive `multiple_of` and `ffn_dim_multiplier`. Correct it."
        )

    stored_kv_heads = lcm(arch.kv_heads, shards)
    derived = params.make_params(arch, source.config, stored_kv_heads, llama2=False)
    needed_values = params.with_defaults(derived)
    for key in with_defaults.keys() & params.ROPE_KEYS:
        needed_values[key] = source.config.rope_parameters.get(params.ROPE_KEYS[key])
    for key, needed in needed_values.items():
        require(f"`{key}`", with_defaults[key], needed)

    if as_written.get("vocab_size") not in (None, -1):  # -1 leaves the size to the tokenizer.
        require("`vocab_size`", as_written["vocab_size"], arch.vocab_size)
    require(
        "a feed-forward width, by `multiple_of` and `ffn_dim_multiplier`, of",
        params.intermediate_size(with_defaults["dim"], multiple_of, multiplier),
        arch.intermediate_size,
    )


def _is_positive_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value > 0
