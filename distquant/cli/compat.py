"""`distquant compat nvidia|amd|meta|tenstorrent`: the flags of the scripts that distquant replaces.

Each becomes one plain command, whose files are then put where the script left its own.
"""

from __future__ import annotations

import argparse
import logging
import os
import shlex
import shutil
from contextlib import suppress
from dataclasses import replace
from math import lcm
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distquant.base.files import (
    PARTIAL,
    atomic,
    atomic_folder,
    checksum,
    copy_access,
    damaged,
    entries,
    read_json,
    write_json,
)
from distquant.cli import ACTIONS
from distquant.config import ConvertConfig, LayoutOptions, group
from distquant.config.arguments import parse_command
from distquant.errors import UserError

if TYPE_CHECKING:  # the rest imports torch, so it waits until there is work
    from distquant.model.source import Source

log = logging.getLogger(__name__)

_QFORMATS = {"fp8": "fp8", "int8_sq": "int8-static"}
_AMD_MODES = {"dyn": ("--smooth", "none"), "smooth": ("--smooth", "norms", "--alpha", "0.5")}
_AMD_SCALES = "ext/smoothquant/act_scales/llama2-7b-gateproj.pt"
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


def main(argv: list[str]) -> int:
    flags = _parser().parse_args(argv)
    print(flags.script(flags))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("distquant compat", allow_abbrev=False)
    scripts = parser.add_subparsers(required=True, metavar="nvidia|amd|meta|tenstorrent")

    def script(function: Any) -> Any:
        name, about = function.__name__.lstrip("_"), function.__doc__
        command = scripts.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.set_defaults(script=function)
        command.add_argument("--overwrite", action="store_true", help="as for the plain command")
        return command.add_argument

    default = "default: %(default)s"
    add = script(_nvidia)
    add("--model_dir", required=True, help="a folder or a hub id")
    add("--dtype", default="float16", help=default)
    add("--qformat", default="fp8", type=str.lower, choices=_QFORMATS, help=default)
    add("--calib_size", default=512, type=int, help=default)
    add("--export_path", default="exported_model", help=default)
    add("--tp_size", type=int, help="default: 1")
    add("--cache_dir", help="where hub downloads go")
    add("--seed", type=int, help="has no effect: the script doesn't shuffle")
    add("--data", default="cnn_dailymail", help=f"text to calibrate on ({default})")
    add = script(_amd)
    add("--model_name", default="7B_chat", help=f"a folder in llama-2-wts-hf ({default})")
    add("--quant_mode", default="smooth", type=str.lower, choices=_AMD_MODES, help=default)
    add("--action", default="save", type=str.lower, choices=("save", "read"), help=default)
    add("--data", help=f"text to calibrate on, in place of $PYTORCH_AIE_PATH/{_AMD_SCALES}")
    add = script(_meta)
    add("--model-path", "--model_path", required=True, help="a folder or a hub id")
    add("--model-size", "--model_size", default="7Bf", type=_size, choices=_SHARDS, help=default)
    add("--output-dir", "--output_dir", required=True, help="a params.json there is kept")
    add = script(_tenstorrent)
    add("in_dir", metavar="IN", help="a folder of Meta shards")
    add("out_dir", metavar="OUT", help="the folder for the chunks")
    add("chunk_size", metavar="CHUNK_SIZE", type=int, help="layers in a file")
    add("-n", "--num_layers", type=int, metavar="LAYERS", help="only checked against the model")
    add("-hs", "--hidden_size", type=int, metavar="WIDTH", help="only checked against the model")
    return parser


def _size(text: str) -> str:
    return text.lower().replace("b", "B")


def _nvidia(flags: argparse.Namespace) -> str:
    """NVIDIA's quantize.py: FP8 or INT8 for TensorRT-LLM."""
    from distquant.cli import summary
    from distquant.pipeline import job

    folder = Path(flags.export_path).resolve()
    run = Path(f"{folder}-run")
    config = _plain(
        *("quantize", _typed(flags.model_dir), "--out", _typed(summary.shown(run))),
        *("--export", f"tensorrt-llm:{_QFORMATS[flags.qformat]}", "--dtype", flags.dtype),
        *("--data", _typed(flags.data), "--samples", flags.calib_size),
        *(("--tp", flags.tp_size) if flags.tp_size is not None else ()),
        *(("--cache-dir", _typed(flags.cache_dir)) if flags.cache_dir else ()),
        overwrite=flags.overwrite,
    )
    print("This writes a tensorrt-llm checkpoint, in place of AMMO's retired JSON and npz layout.")
    if flags.seed is not None:
        print("--seed changes nothing: as in the script, the first rows are taken, unshuffled.")
    _check_replaceable([folder], [run])
    report = job.quantize(config)
    (written,) = report.written
    _publish(written.folder, folder)
    return summary.describe_job(replace(report, written=[replace(written, folder=folder)]))


def _amd(flags: argparse.Namespace) -> str:
    """AMD's save_weights.py: INT8 npz files and a pickled model for Ryzen AI."""
    from distquant.cli import summary
    from distquant.pipeline import job
    from distquant.writers import npz

    name, mode = flags.model_name, flags.quant_mode
    if Path(name).name != name:
        raise UserError(f"--model_name {name} is a path. Name a folder in llama-2-wts-hf.")
    model, weights = Path("llama-2-wts-hf", name), Path(f"weights_{name}")
    if flags.action == "read":
        return ACTIONS["inspect"](_plain("inspect", weights, overwrite=False))
    if not model.is_dir():  # or it would be taken for a hub id
        raise UserError(f"There is no {model}. Run this beside it, or check --model_name.")
    runs = {each: Path(f"{weights}-{each}-run") for each in _AMD_MODES}
    config = _plain(
        *("quantize", model, "--out", runs[mode], "--export", "npz", "--pth"),
        *("--dtype", "float32", *_AMD_MODES[mode], *_amd_statistics(flags)),
        overwrite=flags.overwrite,
    )
    places = {npz.WEIGHTS: weights, npz.PICKLE: Path(f"quantized_llama2_{name}.pth")}
    _check_replaceable(list(places.values()), list(runs.values()))
    report = job.quantize(config)
    for own, place in places.items():
        _publish(report.written[0].folder / own, place.resolve())
    where = " and ".join(map(str, places.values()))
    return f"{summary.describe_job(report)}\nUnder the script's names: {where}"


def _amd_statistics(flags: argparse.Namespace) -> tuple[str, ...]:
    if flags.quant_mode != "smooth":
        if flags.data:
            raise UserError("--quant_mode dyn calibrates nothing. Leave out --data, or use smooth.")
        return ()
    if flags.data:
        return ("--data", _typed(flags.data))
    root = os.environ.get("PYTORCH_AIE_PATH")
    scales = Path(root, _AMD_SCALES) if root else None
    if scales and scales.is_file():
        return ("--act-scales", _typed(scales))
    log.info("There is no %s, so this calibrates.", scales or "$PYTORCH_AIE_PATH")
    return ()


def _meta(flags: argparse.Namespace) -> str:
    """Meta's convert_hf_weights_to_llama.py: a Hugging Face model to bf16 shards."""
    from distquant.writers.request import plan_conversion

    source, shards = _open(flags.model_path, "bfloat16"), _SHARDS[flags.model_size]
    layout = "llama3"
    with suppress(UserError):  # the script's own layout, unless it can't express this model
        plan_conversion("meta", LayoutOptions(shards=shards, meta_layout="llama2"), source)
        layout = "llama2"
    config = _plain(
        *("convert", _typed(flags.model_path), "--to", "meta", "--out", _typed(flags.output_dir)),
        *("--shards", shards, "--meta-layout", layout, "--dtype", "bfloat16"),
        overwrite=flags.overwrite,
    )
    return _convert(config, source)


def _tenstorrent(flags: argparse.Namespace) -> str:
    """Tenstorrent's repack_weights.py: Meta shards to layer chunks."""
    config = _plain(
        *("convert", _typed(flags.in_dir), "--to", "meta-chunks", "--out", _typed(flags.out_dir)),
        *("--chunk-size", flags.chunk_size),
        overwrite=flags.overwrite,
    )
    if not Path(config.source).is_dir():
        raise UserError(f"There is no folder {config.source}. Pass the one with Meta's shards.")
    source = _open(config.source)
    sizes = {"-n": (flags.num_layers, source.arch.blocks)}
    sizes["-hs"] = flags.hidden_size, source.arch.hidden_size
    for flag, (given, own) in sizes.items():
        if given not in (None, own):
            raise UserError(f"{flag} is {given}, but this model's is {own}. Leave {flag} out.")
    return _convert(config, source)


def _plain(*words: object, overwrite: bool) -> Any:
    """Print a command, and return its config."""
    command = [*map(str, words), *["--overwrite"] * overwrite]
    print(f"This stands for:\n{shlex.join(['distquant', *command])}", flush=True)
    return parse_command(command)[1]


def _typed(path: object) -> str:
    """A path that can't be taken for a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def _open(model: str, dtype: str = "auto") -> Source:
    from distquant.model.formats.hub import locate
    from distquant.model.opening import open_source

    return open_source(locate(model), dtype, weights=False)


def _check_replaceable(places: list[Path], runs: list[Path]) -> None:
    """A file may be replaced only if it is one that these runs exported."""
    from distquant.pipeline.export_folder import RECORD
    from distquant.store.run import is_run, read_run

    records = [r for run in runs if is_run(run) for r in read_run(run).exports.values()]
    ours = {digest for record in records for digest in record["files"].values()}
    for path in (p for place in places for p in (place, *(place / n for n in entries(place)))):
        if path.is_file() and not path.is_symlink():
            in_the_way = (
                read_json(path) not in records
                if path.name == RECORD
                else not (ours and checksum(path) in ours)
            )
        else:
            in_the_way = path not in places or path.is_file()
        if in_the_way:
            raise UserError(f"{path} is in the way, and this command didn't write it. Move it.")


def _publish(exported: Path, place: Path) -> None:
    """Give a file or folder a second name, whole or not at all."""
    if not exported.is_dir():
        with atomic(place) as new:
            _link(exported, new)
        return
    with atomic_folder(place) as new:
        for name in entries(exported):
            (new / name).parent.mkdir(exist_ok=True)
            _link(exported / name, new / name)


def _link(existing: str | Path, new: str | Path) -> None:
    try:
        os.link(existing, new)
    except OSError:  # some file systems have no hard links
        shutil.copyfile(existing, new)


def _convert(config: ConvertConfig, source: Source) -> str:
    """`distquant convert`, which on its own refuses a folder that holds the user's files."""
    from distquant.cli import summary
    from distquant.model.formats.meta.params import PARAMS
    from distquant.pipeline import job
    from distquant.pipeline.export_folder import RECORD, differences, read_record, refuse_edits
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
    same = earlier["files"] and not differences(earlier, wanted.identity(source, None), source)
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
    from distquant.model.formats.meta import params as meta

    arch, stated, given = source.arch, meta.read_params(path), read_json(path)
    derived = meta.make_params(arch, source.config, lcm(arch.kv_heads, shards), False)
    pairs = {f"`{key}`": (stated[key], own) for key, own in meta.with_defaults(derived).items()}
    for key in stated.keys() & meta.ROPE_KEYS:
        pairs[f"`{key}`"] = stated[key], source.config.rope_parameters.get(meta.ROPE_KEYS[key])
    if given.get("vocab_size") not in (None, -1):  # -1 leaves it to the tokenizer
        pairs["`vocab_size`"] = given["vocab_size"], arch.vocab_size
    ffn = given.get("multiple_of", 256), given.get("ffn_dim_multiplier")
    if not all(type(value) in (int, float) and value > 0 for value in (ffn[0], ffn[1] or 1)):
        raise UserError(
            f"{path} needs positive `multiple_of` and `ffn_dim_multiplier`. Correct it."
        )
    about = "a feed-forward width, by `multiple_of` and `ffn_dim_multiplier`, of"
    pairs[about] = meta.intermediate_size(stated["dim"], *ffn), arch.intermediate_size
    for key, (value, own) in pairs.items():
        if value != own:
            raise UserError(
                f"{path} has {key} {value}, but these weights need {own}. Correct it, or remove "
                "it to have one derived."
            )
