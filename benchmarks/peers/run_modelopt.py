"""Quantize with NVIDIA ModelOpt: static FP8, exported in the Hugging Face layout."""

import modelopt.torch.quantization as mtq
import torch
from common import load, parse_job
from modelopt.torch.export import export_hf_checkpoint

RECIPES = {"fp8": mtq.FP8_DEFAULT_CFG}

job = parse_job()
model, tokenizer, rows = load(job)
device = "cuda" if torch.cuda.is_available() else "cpu"


@torch.no_grad()
def calibrate(model: torch.nn.Module) -> None:
    """Pass each row through the model's blocks. The head is left out, as no logits are needed."""
    for row in rows:
        model.model(torch.tensor([row], device=device), use_cache=False)


model = mtq.quantize(model.to(device), RECIPES[job.recipe], calibrate)
export_hf_checkpoint(model, export_dir=job.out)
tokenizer.save_pretrained(job.out)
