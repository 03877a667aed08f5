"""Measure GGUF files by llama.cpp's own programs, beside those that its quantizer makes."""

import itertools
import json
import re
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.harness import SMOL, Bench, header, measure, row
from benchmarks.larger_models import WITH_EXPERTS
from tests.support import llama_cpp

# A mix gets the size of llama.cpp's file in the recipe that it names.
MIX = "mix at q3_k_m"
RECIPES = {SMOL: ("q4_0", "iq4_nl"), WITH_EXPERTS: ("q4_k_m", "q3_k_m", "q2_k", MIX)}
_SAMPLES = 8
_CHUNKS = ("-c", 512, "-b", 512)
_TEST_CHUNKS = 8
_DECODED_TOKENS = 64


def gguf(bench: Bench) -> None:
    """Score our GGUF files and llama-quantize's, each made from 8 articles, by llama-perplexity."""
    header("Model", "Recipe", "MB", "Theirs", "KL", "Theirs", "Share", "Tokens/s", "Theirs")
    for model, recipes in RECIPES.items():
        folder = bench.work / model.rpartition("/")[2]
        theirs = their_files(bench, model, folder)
        ours = our_files(bench, model, folder, theirs)
        for recipe in recipes:
            files = (ours[recipe], theirs[recipe.split()[-1]])
            kls = [kl(file, folder) for file in files]
            sizes = [f"{file.stat().st_size / 1e6:.1f}" for file in files]
            figures = [*sizes, *(f"{value:.4f}" for value in kls), kls[0] / kls[1]]
            row(model, recipe, *figures, *decoding_speeds(files))


def their_files(bench: Bench, model: str, folder: Path) -> dict[str, Path]:
    """Convert the model, save its predictions, and quantize it with an importance matrix."""
    folder.mkdir(exist_ok=True)
    float_file = folder / "float.gguf"
    source = snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    convert = (llama_cpp.converter(), source, "--outtype", "f32", "--outfile", float_file)
    measure(sys.executable, *convert)
    base = ("--kl-divergence-base", folder / "float.logits", "--chunks", _TEST_CHUNKS)
    llama_cpp.run("llama-perplexity", "-m", float_file, "-f", bench.test_text, *base, *_CHUNKS)

    # It gets all of each article, of which distquant reads only the first 512 tokens.
    with bench.data.open(encoding="utf-8") as lines:
        articles = [json.loads(line)["article"] for line in itertools.islice(lines, _SAMPLES)]
    (folder / "articles.txt").write_text("\n\n".join(articles), encoding="utf-8")
    importance = folder / "imatrix.gguf"
    text = ("-f", folder / "articles.txt", "--no-ppl", *_CHUNKS)
    llama_cpp.run("llama-imatrix", "-m", float_file, "-o", importance, *text)

    files = {recipe: folder / f"{recipe}.gguf" for recipe in RECIPES[model] if recipe != MIX}
    for recipe, file in files.items():
        llama_cpp.run("llama-quantize", "--imatrix", importance, float_file, file, recipe)
    return files


def our_files(bench: Bench, model: str, folder: Path, theirs: dict[str, Path]) -> dict[str, Path]:
    """Export each recipe from one calibration, with no flag but the recipe or the size."""
    run = folder / "run"
    text = ("--data", bench.data, "--samples", _SAMPLES, "--seq-len", 512, "--dtype", "float32")
    exports = [f"--export=gguf:{recipe}" for recipe in theirs]
    bench.distquant("quantize", model, "--out", run, *text, *exports)
    files = {recipe: next(run.glob(f"exports/gguf-{recipe}/*.gguf")) for recipe in theirs}
    if MIX in RECIPES[model]:
        size = theirs[MIX.split()[-1]].stat().st_size
        bench.distquant("export", run, "--to", "gguf", "--max-size", size)
        files[MIX] = next(run.glob("exports/gguf-mix-*/*.gguf"))
    return files


def kl(file: Path, folder: Path) -> float:
    """Return a file's mean KL from the float model's saved predictions."""
    base = ("--kl-divergence-base", folder / "float.logits", "--kl-divergence")
    printed = llama_cpp.run("llama-perplexity", "-m", file, *base, *_CHUNKS)
    return float(re.search(r"Mean\s+KLD:\s+([\d.]+)", printed)[1])


def decoding_speeds(files: tuple[Path, ...]) -> list[int]:
    """Return each file's best speed of decoding on one thread, in rounds that take turns."""
    speeds = dict.fromkeys(files, 0.0)
    for file in files * 2:
        job = ("-m", file, "-p", 0, "-n", _DECODED_TOKENS, "-t", 1, "-r", 2, "-o", "jsonl")
        result = json.loads(re.search(r"^\{.*\}$", llama_cpp.run("llama-bench", *job), re.M)[0])
        speeds[file] = max(speeds[file], *result["samples_ts"])
    return [round(speed) for speed in speeds.values()]
