"""Quantize with llm-compressor: static FP8, SmoothQuant and per-token INT8, or 4 bits."""

import torch
from common import load, parse_job
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

IGNORE = ["lm_head", r"re:.*mlp\.gate$"]  # and routers


def preset(scheme: str) -> QuantizationModifier:
    return QuantizationModifier(targets="Linear", scheme=scheme, ignore=IGNORE)


def w4(modifier: type) -> object:
    """The W4A16 preset, but in groups of 64."""
    weights = QuantizationArgs(num_bits=4, symmetric=True, strategy="group", group_size=64)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    return modifier(config_groups={"group_0": scheme}, ignore=IGNORE)


RECIPES = {
    "fp8": lambda: [preset("FP8")],
    "int8": lambda: [SmoothQuantModifier(smoothing_strength=0.5), preset("W8A8")],
    "nvfp4-gptq": lambda: [GPTQModifier(targets="Linear", scheme="NVFP4", ignore=IGNORE)],
    "w4-gptq": lambda: [w4(GPTQModifier)],
    "w4-awq": lambda: [AWQModifier(), w4(QuantizationModifier)],
}

# Ranges need only one pass, with each expert on its own tokens.
# The sequential pipeline would trace the model first.
FASTEST = {"pipeline": "basic", "moe_calibrate_all_experts": False}

# A recipe that ends in `-fast` doesn't run each block a second time to carry its errors forward.
FAST = "-fast"

job = parse_job()
recipe = job.recipe.removesuffix(FAST)
settings = FASTEST if recipe == "fp8" else {"propagate_error": not job.recipe.endswith(FAST)}
if recipe == "w4-awq" and not torch.cuda.is_available():
    torch.Tensor.pin_memory = lambda tensor: tensor  # its AWQ pins memory, which needs a GPU
model, tokenizer, rows = load(job)
oneshot(
    model=model,
    processor=tokenizer,
    dataset=Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(r) for r in rows]}),
    recipe=RECIPES[recipe](),
    num_calibration_samples=job.samples,
    max_seq_length=job.seq_len,
    shuffle_calibration_samples=False,
    **settings,
)
model.save_pretrained(job.out, save_compressed=True)
tokenizer.save_pretrained(job.out)
