"""The `gguf` target: one file, or a few shards, for llama.cpp and the programs built on it.

| Module | Job |
|---|---|
| `families.py` | Each family's architecture, and how its tensors are rearranged |
| `hyperparameters.py` | The keys that stand for config.json, and what they can't say |
| `vocabulary.py` | The tokenizer, chat template and stop tokens |
| `pieces.py` | The file's tensors, each as a part of one of the model's |
| `mixes.py` | The type that each tensor gets under one of llama.cpp's recipes |
| `container.py`, `shards.py`, `reader.py` | The bytes of a file; writing an export; reading one |

They need the optional `gguf` package, so each is imported only once that is known to be there.
"""

import shlex
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from distquant.config import LayoutOptions
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.quant.formats import FLOAT
from distquant.quant.plan import BUILT_IN, Plan
from distquant.store.result import Result
from distquant.writers import BlockReader, CodeReader, Files, Writer
from distquant.writers.common import check_scheme, refuse_kv_cache, vision_dropped_notice
from distquant.writers.consumers import assess_support
from distquant.writers.findings import Findings, MainFile, Obstacle
from distquant.writers.listing import Entry
from distquant.writers.side_files import licence_writers

MODELFILE = "Modelfile"
SCHEMES = [*(recipe.layer for recipe in BUILT_IN.values() if recipe.layer.ggml_type), FLOAT]


def resolve(plan: Plan, source: Source, layout: LayoutOptions) -> Plan:
    """Give each tensor its type, or refuse a model or a tokenizer that llama.cpp would misread."""
    require_extra()
    from distquant.writers.gguf import families, mixes, vocabulary

    families.family_of(source).hyperparameters(source)  # This refuses what the keys can't say.
    check_scheme("gguf", plan, SCHEMES)
    refuse_kv_cache("gguf", plan)
    vocabulary.tokenizer_kind(source)
    return mixes.with_llama_cpps_types(plan, source)


def files(result: Result, layout: LayoutOptions) -> Files:
    """List the export's shards, any licence, and the file that Ollama makes a model from."""
    require_extra()
    from distquant.writers.gguf.shards import shard_writers

    shards = shard_writers(result)
    all_files = shards | licence_writers(result.source)
    if len(shards) == 1:  # Ollama reads no split model.
        (name,) = shards
        all_files[MODELFILE] = lambda path: path.write_text(f"FROM ./{name}\n")
    return all_files


def next_steps(result: Result, layout: LayoutOptions, folder: Path) -> list[str]:
    """Return the commands for llama.cpp's server and for Ollama."""
    support = assess_support("gguf", result.plan, result.source)
    return [*support.lines(folder), *vision_dropped_notice(result.source)]


def contents(folder: Path) -> Iterable[Entry]:
    """List the tensors of each GGUF file in a folder."""
    return [entry for path in sorted(folder.glob("*.gguf")) for entry in list_gguf_file(path)]


def list_gguf_file(path: Path) -> Iterable[Entry]:
    """List the tensors of one GGUF file."""
    require_extra()
    from distquant.writers.gguf.container import list_tensors

    return list_tensors(path)


def read_back(path: Path, shapes: Result, layout: LayoutOptions) -> BlockReader:
    """Open an export's folder, or anyone's GGUF file of the same model, to read real values."""
    require_extra()
    from distquant.writers.gguf.reader import ModelReader

    return ModelReader(path, shapes.source).values


def read_codes(path: Path, shapes: Result) -> CodeReader:
    """Open the same files as `read_back`, to read blocks whose matrices stay packed."""
    require_extra()
    from distquant.writers.gguf.reader import ModelReader

    return ModelReader(path, shapes.source).codes


def is_gguf(path: Path) -> bool:
    """Tell whether a path is a GGUF file, or a folder that has one and no config.json."""
    if path.is_dir():
        return any(path.glob("*.gguf")) and not (path / "config.json").exists()
    return path.suffix.lower() == ".gguf"


def require_extra() -> None:
    """Refuse to go on if the package of the `gguf` extra is not installed."""
    if not find_spec("gguf"):
        raise UserError(
            "GGUF files need llama.cpp's `gguf` package. Install it with "
            "`pip install 'distquant[gguf]'`."
        )


def _llama_cpp(plan: Plan, source: Source) -> Findings:
    from distquant.writers.gguf.families import family_of
    from distquant.writers.gguf.shards import shard_names

    yield MainFile(shard_names(plan, source)[0])
    config = source.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    if window and window < config.max_position_embeddings and not family_of(source).has_windows:
        yield f"it ignores the sliding window, so results differ after {window:,} tokens"


def _ollama(plan: Plan, source: Source) -> Findings:
    from distquant.writers.gguf.shards import shard_names

    first, *others = shard_names(plan, source)
    if others:
        command = shlex.join(["llama-gguf-split", "--merge", first, "model.gguf"])
        yield Obstacle("reads no split model", f"Join the shards with `{command}`")
    yield MainFile(MODELFILE)


WRITER = Writer(
    resolve=resolve,
    files=files,
    next_steps=next_steps,
    contents=contents,
    read_back=read_back,
    read_codes=read_codes,
    takes_any_model=True,
    servers={"llama.cpp": _llama_cpp, "Ollama": _ollama},
    # Some families' norms are stored with 1 added, in float32.
    absolute_tolerance=1e-6,
)
