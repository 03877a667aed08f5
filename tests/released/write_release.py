"""Make a release's archive: `python tests/released/write_release.py COMMIT` writes COMMIT.tar.xz.

The archive holds tiny random models, what the commit stored for them, and its user docs.
`commands.json` in it says how each folder was made. The runs below are those of the newest release,
so an older archive holds only some of them.
"""

import json
import os
import random
import re
import shutil
import string
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
# Runs and sweeps record where their models and text lay, so they are made and tested here.
PLACE = Path("/tmp/distquant-release")
DOCS = ("README.md", "docs", "configs", "examples", "launch", "slurm")

SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
LLAMA = SIZES | {"intermediate_size": 64, "num_key_value_heads": 1}
MODELS = {
    "llama": LLAMA | {"num_hidden_layers": 3, "num_key_value_heads": 2},
    "mixtral": LLAMA,
    "qwen3_moe": LLAMA | {"moe_intermediate_size": 32, "num_experts": 12},
    "gemma3": LLAMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "falcon-rw": SIZES,
}
DATA = "--data text.txt --samples 4 --seq-len 16 --batch-size 2"
RUNS = {
    "dense": "llama --export hf:fp8 --export hf:w4 --export hf:int8 --export npz --pth --export "
    "tensorrt-llm:int8-static --tp 2 --export meta --shards 2 --export meta-chunks --chunk-size 2 "
    "--export mediapipe --context-length 32 --group-size 32",
    "bins": "falcon-rw --export mediapipe-bins --smooth all",
    "experts": "mixtral --export hf --export tensorrt-llm --smooth all --kv-cache fp8",
    "experts-auto": "qwen3_moe --recipe w4 --group-size 32 --rounding gptq --keep-float auto:3",
    "fp8-source": "dense/exports/hf-fp8 --recipe int8",
    "vision": "gemma3 --recipe int8-static",
    "auto": "llama --recipe int8-static --keep-float auto:2 --keep-float 0.self_attn.o_proj",
    "rotated": "llama --recipe w8 --rotate",
    "half": "llama --recipe int8 --rounding gptq --checkpoint-every 0",
    "fp4": "llama --export hf:nvfp4 --export modelopt:nvfp4 --export hf:mxfp4 --kv-cache fp8",
    "mix": "qwen3_moe --recipe nvfp4 --layers self_attn=fp8",
    "best": "llama --recipe w4 --group-size 32 --rounding best",
    "budget": "llama --recipe w4 --group-size 32 --promote-to w8 --max-size 87kB",
    "gated": "llama --recipe fp8 --config gate.yaml",
    "half-back": "llama --recipe w4 --group-size 32 --rounding best --checkpoint-every 0",
}
# Each of these runs is interrupted as it is about to finish a file whose path matches.
INTERRUPTED = {"half": "calibration/block-0002", "half-back": "results/.*/block-0000"}
GATE = """\
eval: {data: other.txt, samples: 2, seq_len: 16}
max_kl: 0.5
"""
SWEEP = """\
model: llama
out: sweep
data: text.txt
samples: 4
seq_len: 16
grid: {recipe: [int8, fp8], rounding: [nearest, gptq]}
eval: {data: other.txt, samples: 2, seq_len: 16}
"""


def write_inputs():
    """Write the tiny models, the texts and the configs into the working folder."""
    import models
    import torch
    from tokenizers import Tokenizer, decoders, pre_tokenizers
    from tokenizers.models import BPE
    from transformers import PreTrainedTokenizerFast

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: number for number, token in enumerate(["<|endoftext|>", *letters])}
    bpe = Tokenizer(BPE(vocabulary, merges=[]))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<|endoftext|>")
    for name, sizes in MODELS.items():
        models.random_model(name, **sizes).to(torch.bfloat16).save_pretrained(name)
        tokenizer.save_pretrained(name)

    alphabet = string.ascii_letters + string.digits + "  "
    for name in ("text.txt", "other.txt"):
        generator = random.Random(name)
        lines = ["".join(generator.choices(alphabet, k=40)) for _ in range(8)]
        Path(name).write_text("\n".join(lines))
    Path("sweep.yaml").write_text(SWEEP)
    Path("gate.yaml").write_text(GATE)


def interrupt_half_way(event, details):
    """An audit hook that stops each run in `INTERRUPTED` at its file, as Ctrl-C would."""
    if event != "os.rename":
        return
    for run, pattern in INTERRUPTED.items():
        if re.search(f"/{run}/{pattern}", str(details[1])):
            raise KeyboardInterrupt


def write_outputs(checkout):
    """Run every command with the release's own code, which lies in `checkout`."""
    from mediapipe_tools import any_size_combines

    from distquant import __file__ as imported
    from distquant.cli import main

    assert imported.startswith(checkout)
    commands = {run: f"quantize {flags} {DATA} --out {run}" for run, flags in RUNS.items()}
    commands["scores"] = "eval vision --data other.txt --samples 2 --seq-len 16"
    commands["sweep"] = "sweep sweep.yaml"
    commands["report"] = "report dense --out report"
    commands["converted"] = "convert llama --to meta --shards 2 --out converted"
    sys.addaudithook(interrupt_half_way)
    for name, command in commands.items():
        with any_size_combines():  # A real job would refuse the model of `bins` as too small.
            status = main(command.split())
        assert status == (130 if name in INTERRUPTED else 0), command
    Path("commands.json").write_text(json.dumps(commands, indent=1))


def unpack(commit, paths, folder):
    """Extract these paths, as they were at a commit, into a folder."""
    archive = subprocess.check_output(["git", "archive", commit, *paths], cwd=HERE.parents[1])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)


if __name__ == "__main__":
    (commit,) = sys.argv[1:]
    sys.path.insert(0, str(HERE.parent / "support"))
    (PLACE / "manual").mkdir(parents=True)
    try:
        os.chdir(PLACE)
        unpack(commit, DOCS, "manual")
        with tempfile.TemporaryDirectory() as checkout:
            unpack(commit, ["distquant"], checkout)
            sys.path.insert(0, checkout)
            write_inputs()
            write_outputs(checkout)
        with tarfile.open(HERE / f"{commit}.tar.xz", "w:xz") as archive:
            archive.add(".")
    finally:
        shutil.rmtree(PLACE)
