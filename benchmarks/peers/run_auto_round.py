"""Quantize with AutoRound: 4-bit weights in groups of 64, by its light or its default recipe.

AutoRound chooses its own dtype. That is bfloat16, and twice as fast, where the processor has it.
"""

import argparse
import json
from pathlib import Path

import torch
from auto_round import AutoRound
from common import parse_job
from transformers import AutoTokenizer

RECIPES = {"w4-light": {"iters": 50, "lr": 5e-3}, "w4-default": {"iters": 200}}


def read_full_rows(job: argparse.Namespace) -> list[torch.Tensor]:
    """Return the first articles that have at least `seq_len` tokens, each as [1, seq_len].

    AutoRound skips shorter rows, so it gets a few more tokens than the other tools do.
    """
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    rows = []
    with Path(job.data).open(encoding="utf-8") as lines:
        for line in lines:
            tokens = tokenizer(json.loads(line)["article"]).input_ids
            if len(tokens) >= job.seq_len:
                rows.append(torch.tensor([tokens[: job.seq_len]]))
            if len(rows) == job.samples:
                break
    return rows


job = parse_job()
tuner = AutoRound(
    job.model,
    scheme="W4A16",
    group_size=64,
    dataset=read_full_rows(job),
    nsamples=job.samples,
    seqlen=job.seq_len,
    batch_size=8,
    device_map=0 if torch.cuda.is_available() else "cpu",
    enable_torch_compile=False,
    seed=42,
    **RECIPES[job.recipe],
)
_, saved = tuner.quantize_and_save(output_dir=f"{job.out}-all", format="llm_compressor")

# AutoRound saves in a subfolder of the one that it is given, and returns its path or a list.
export = saved if isinstance(saved, str) else saved[0]
Path(export).rename(job.out)
