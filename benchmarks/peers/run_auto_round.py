"""Quantize with AutoRound: 4-bit weights in groups of 64, by its light or its default recipe.

It chooses its own type: bfloat16 where the processor has that, which is twice as fast.
"""

import itertools
import json
from pathlib import Path

import torch
from auto_round import AutoRound
from common import parse_job
from transformers import AutoTokenizer

RECIPES = {"w4-light": {"iters": 50, "lr": 5e-3}, "w4-default": {"iters": 200}}

job = parse_job()
tokenizer = AutoTokenizer.from_pretrained(job.model)
with Path(job.data).open(encoding="utf-8") as lines:
    rows = (tokenizer(json.loads(line)["article"]).input_ids[: job.seq_len] for line in lines)
    # It skips shorter rows, so it gets the first that are full: a few more tokens than the others.
    full = list(itertools.islice((row for row in rows if len(row) == job.seq_len), job.samples))
tuner = AutoRound(
    job.model,
    scheme="W4A16",
    group_size=64,
    dataset=[torch.tensor([row]) for row in full],
    nsamples=job.samples,
    seqlen=job.seq_len,
    batch_size=8,
    device_map=0 if torch.cuda.is_available() else "cpu",
    enable_torch_compile=False,
    seed=42,
    **RECIPES[job.recipe],
)
_, folder = tuner.quantize_and_save(output_dir=f"{job.out}-all", format="llm_compressor")
Path(folder if isinstance(folder, str) else folder[0]).rename(job.out)  # it adds a level
