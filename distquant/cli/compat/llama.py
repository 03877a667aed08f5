"""Meta's convert_hf_weights_to_llama.py and Tenstorrent's repack_weights.py."""

from __future__ import annotations

import argparse
import shutil
from contextlib import suppress
from dataclasses import replace
from math import lcm
from pathlib import Path
from typing import TYPE_CHECKING

from distquant.base.files import checksum, copy_access, damaged, entries, read_json, write_json
from distquant.base.paths import PARTIAL
from distquant.cli.compat.common import DEFAULT, Add, open_outline, plain, typed
from distquant.config import ConvertConfig, LayoutOptions, group
from distquant.errors import UserError

if TYPE_CHECKING:  # the rest imports torch, so it waits until there is work
    from distquant.model.source import Source


_SHARDS = {
    "7B": 1,
    "7Bf": 1,
    "13B": 2,
    "13Bf": 2,
    "30B": 4,
    "34B": 4,
    "65B": 8,
    "70B": 8,
    "70Bf": 8,
}


def meta_flags(add: Add) -> None:
    add("--model-path", "--model_path", required=True, help="a folder or a hub id")
    add("--model-size", "--model_size", default="7Bf", type=_size, choices=_SHARDS, help=DEFAULT)
    add("--output-dir", "--output_dir", required=True, help="a params.json there is kept")


def tenstorrent_flags(add: Add) -> None:
    add("in_dir", metavar="IN", help="a folder of Meta shards")
    add("out_dir", metavar="OUT", help="the folder for the chunks")
    add("chunk_size", metavar="CHUNK_SIZE", type=int, help="layers in a file")
    add("-n", "--num_layers", type=int, metavar="LAYERS", help="only checked against the model")
    add("-hs", "--hidden_size", type=int, metavar="WIDTH", help="only checked against the model")


def _size(text: str) -> str:
    return text.lower().replace("b", "B")


def meta(flags: argparse.Namespace) -> str:
    """Meta's convert_hf_weights_to_llama.py: a Hugging Face model to bf16 shards."""
    from distquant.writers.request import plan_conversion

    source, shards = open_outline(flags.model_path, "bfloat16"), _SHARDS[flags.model_size]
    layout = "llama3"
    with suppress(UserError):  # the script's own layout, unless it can't express this model
        plan_conversion("meta", LayoutOptions(shards=shards, meta_layout="llama2"), source)
        layout = "llama2"
    config = plain(
        *("convert", typed(flags.model_path), "--to", "meta", "--out", typed(flags.output_dir)),
        *("--shards", shards, "--meta-layout", layout, "--dtype", "bfloat16"),
        overwrite=flags.overwrite,
    )
    return _convert(config, source)


def tenstorrent(flags: argparse.Namespace) -> str:
    """Tenstorrent's repack_weights.py: Meta shards to layer chunks."""
    config = plain(
        *("convert", typed(flags.in_dir), "--to", "meta-chunks", "--out", typed(flags.out_dir)),
        *("--chunk-size", flags.chunk_size),
        overwrite=flags.overwrite,
    )
    if not Path(config.source).is_dir():
        raise UserError(f"There is no folder {config.source}. Pass the one with Meta's shards.")
    source = open_outline(config.source)
    sizes = {"-n": (flags.num_layers, source.arch.blocks)}
    sizes["-hs"] = flags.hidden_size, source.arch.hidden_size
    for flag, (given, own) in sizes.items():
        if given not in (None, own):
            raise UserError(f"{flag} is {given}, but this model's is {own}. Leave {flag} out.")
    return _convert(config, source)


def _convert(config: ConvertConfig, source: Source) -> str:
    """`distquant convert`, which on its own refuses a folder that holds the user's files."""
    from distquant.cli import summary
    from distquant.model.formats.meta.params import PARAMS
    from distquant.pipeline import job
    from distquant.pipeline.export_folder import (
        RECORD,
        changes_from,
        provenance_of,
        read_record,
        refuse_edits,
    )
    from distquant.writers.request import plan_conversion

    folder = Path(config.out).resolve()
    staging = folder / f".distquant{PARTIAL}"
    earlier = read_record(folder) if (folder / RECORD).is_file() else {"files": {}}
    faulty = damaged(folder, earlier["files"])
    # An edited params.json has become the user's, and so has a link under any name.
    ours = {RECORD, *earlier["files"]} - ({PARAMS} & set(faulty))
    ours = {name for name in ours if not (folder / name).is_symlink()}
    theirs = [n for n in entries(folder) if n not in ours and not n.startswith(staging.name)]
    if not theirs and not staging.exists():
        return "\n".join(summary.describe_export(job.convert(config), []))
    wanted = plan_conversion(config.to, group(config, LayoutOptions), source)
    _check_kept(folder, theirs, source, config.shards)
    same = earlier["files"] and not changes_from(earlier, provenance_of(wanted, source), source)
    if earlier["files"] and not (same or config.overwrite):
        raise UserError(f"{folder} holds another export. Pass --overwrite; your own files stay.")
    at_risk = [] if config.overwrite else [name for name in faulty if name in ours]
    refuse_edits(folder, at_risk)
    shutil.rmtree(staging, ignore_errors=True)
    written = job.convert(replace(config, out=str(staging)))
    try:
        refuse_edits(folder, at_risk, staging)
    except UserError:
        shutil.rmtree(staging)
        raise
    for name in ours:
        if (staging / name).exists():
            copy_access(folder / name, staging / name)
        (folder / name).unlink(missing_ok=True)
    kept = [f"Kept your {name}." for name in _merge(staging, folder, theirs)]
    return "\n".join(summary.describe_export(replace(written, folder=folder, reused=False), kept))


def _merge(staging: Path, folder: Path, theirs: list[str]) -> list[str]:
    """Move an export in among the user's files. Returns those that were kept in place of ours."""
    from distquant.model.formats.meta.checklist import CHECKLIST, write_checklist
    from distquant.pipeline.export_folder import RECORD, read_record

    record = read_record(staging)
    record["kept"] = theirs
    clashes = [name for name in theirs if record["files"].pop(name, None)]
    for name in record["files"]:
        (folder / name).parent.mkdir(exist_ok=True)
        (staging / name).rename(folder / name)
    if CHECKLIST in record["files"] and clashes:
        listed = [line.split()[1] for line in (folder / CHECKLIST).read_text().splitlines()]
        write_checklist(listed, folder / CHECKLIST)
        record["files"][CHECKLIST] = checksum(folder / CHECKLIST)
    write_json(folder / RECORD, record)
    shutil.rmtree(staging)
    return clashes


def _check_kept(folder: Path, theirs: list[str], source: Source, shards: int) -> None:
    """The user's files stay, so those that a loader reads must fit the new weights."""
    from distquant.model.formats.meta.checklist import CHECKLIST
    from distquant.model.formats.meta.params import PARAMS
    from distquant.model.formats.meta.tokenizer import TOKENIZER

    if PARAMS in theirs:
        _check_params(folder / PARAMS, source, shards)
    causes = {n: "loaders take every .pth" for n in theirs if n.endswith(".pth") and "/" not in n}
    if CHECKLIST in theirs:
        causes[CHECKLIST] = "it lists other weights"
    own, kept = source.companions().get(TOKENIZER), folder / TOKENIZER
    if own and TOKENIZER in theirs and not (kept.is_file() and checksum(kept) == checksum(own)):
        causes[TOKENIZER] = "it is not this model's"
    for name, cause in causes.items():
        raise UserError(f"{folder / name} is in the way: {cause}. Move it.")


def _check_params(path: Path, source: Source, shards: int) -> None:
    """Meta's code builds the model from this file, so it must describe these weights."""
    from distquant.model.formats.meta import params

    arch, stated, given = source.arch, params.read_params(path), read_json(path)
    derived = params.make_params(arch, source.config, lcm(arch.kv_heads, shards), False)
    pairs = {f"`{key}`": (stated[key], own) for key, own in params.with_defaults(derived).items()}
    for key in stated.keys() & params.ROPE_KEYS:
        pairs[f"`{key}`"] = stated[key], source.config.rope_parameters.get(params.ROPE_KEYS[key])
    if given.get("vocab_size") not in (None, -1):  # -1 leaves it to the tokenizer
        pairs["`vocab_size`"] = given["vocab_size"], arch.vocab_size
    ffn = given.get("multiple_of", 256), given.get("ffn_dim_multiplier")
    if not all(type(value) in (int, float) and value > 0 for value in (ffn[0], ffn[1] or 1)):
        raise UserError(
            f"{path} needs positive `multiple_of` and `ffn_dim_multiplier`. Correct it."
        )
    about = "a feed-forward width, by `multiple_of` and `ffn_dim_multiplier`, of"
    pairs[about] = params.intermediate_size(stated["dim"], *ffn), arch.intermediate_size
    for key, (value, own) in pairs.items():
        if value != own:
            raise UserError(
                f"{path} has {key} {value}, but these weights need {own}. Correct it, or remove "
                "it to have one derived."
            )
