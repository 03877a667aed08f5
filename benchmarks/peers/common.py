"""Give a peer the same model, dtype and token rows as distquant gets."""

import argparse
import itertools
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def parse_job() -> argparse.Namespace:
    """Parse the arguments that `Bench.job` gives to every tool."""
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    for name in ("data", "dtype", "recipe", "out"):
        parser.add_argument(f"--{name}", required=True)
    for name in ("samples", "seq-len"):
        parser.add_argument(f"--{name}", type=int, required=True)
    return parser.parse_args()


def load(job: argparse.Namespace) -> tuple:
    """Return the model, its tokenizer and the calibration rows as token ids."""
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    with Path(job.data).open(encoding="utf-8") as lines:
        texts = [json.loads(line)["article"] for line in itertools.islice(lines, job.samples)]
    rows = tokenizer(texts, truncation=True, max_length=job.seq_len)["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=getattr(torch, job.dtype))
    return model, tokenizer, rows
