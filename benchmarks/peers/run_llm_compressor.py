"""Quantize with llm-compressor: static FP8, or SmoothQuant and per-token INT8."""

from common import load, parse_job
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

job = parse_job()
model, tokenizer, rows = load(job)
scheme = {"fp8": "FP8", "int8": "W8A8"}[job.recipe]
recipe = [QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])]
if job.recipe == "int8":
    recipe.insert(0, SmoothQuantModifier(smoothing_strength=0.5))
oneshot(
    model=model,
    processor=tokenizer,
    dataset=Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(r) for r in rows]}),
    recipe=recipe,
    num_calibration_samples=job.samples,
    max_seq_length=job.seq_len,
    shuffle_calibration_samples=False,
)
model.save_pretrained(job.out, save_compressed=True)
tokenizer.save_pretrained(job.out)
