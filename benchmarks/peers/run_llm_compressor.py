"""Quantize a model with llm-compressor, in one of the settings that the benchmark compares."""

import torch
from common import load, parse_job
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

# The head and the routers stay in float, as they do in distquant.
IGNORE = ["lm_head", r"re:.*mlp\.gate$", r"re:.*\.router.*"]


def preset(scheme: str) -> QuantizationModifier:
    return QuantizationModifier(targets="Linear", scheme=scheme, ignore=IGNORE)


def w4(modifier: type) -> object:
    """Return a modifier for the W4A16 preset, but in groups of 64."""
    weights = QuantizationArgs(num_bits=4, symmetric=True, strategy="group", group_size=64)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    return modifier(config_groups={"group_0": scheme}, ignore=IGNORE)


def static_int8() -> QuantizationModifier:
    """Return a modifier for the W8A8 preset, but with a calibrated scale for each input."""
    weights = QuantizationArgs(num_bits=8, symmetric=True, strategy="channel")
    inputs = QuantizationArgs(num_bits=8, strategy="tensor", observer="static_minmax")
    scheme = QuantizationScheme(targets=["Linear"], weights=weights, input_activations=inputs)
    return QuantizationModifier(config_groups={"group_0": scheme}, ignore=IGNORE)


RECIPES = {
    "fp8": lambda: [preset("FP8")],
    "int8": lambda: [SmoothQuantModifier(smoothing_strength=0.5), preset("W8A8")],
    "int8-alpha0.8": lambda: [SmoothQuantModifier(smoothing_strength=0.8), preset("W8A8")],
    "int8-static-alpha0.8": lambda: [SmoothQuantModifier(smoothing_strength=0.8), static_int8()],
    "nvfp4-gptq": lambda: [GPTQModifier(targets="Linear", scheme="NVFP4", ignore=IGNORE)],
    "w4-gptq": lambda: [w4(GPTQModifier)],
    "w4-awq": lambda: [AWQModifier(), w4(QuantizationModifier)],
}

# FP8's ranges need only one pass, with each expert on its own tokens. The default pipeline would
# trace the model first.
FASTEST_FP8 = {"pipeline": "basic", "moe_calibrate_all_experts": False}

# A recipe that ends in `-fast` doesn't run each block a second time to carry its errors forward.
FAST = "-fast"

job = parse_job()
recipe = job.recipe.removesuffix(FAST)
settings = FASTEST_FP8 if recipe == "fp8" else {"propagate_error": not job.recipe.endswith(FAST)}
if recipe == "w4-awq" and not torch.cuda.is_available():
    torch.Tensor.pin_memory = lambda tensor: tensor  # Its AWQ pins memory, which needs a GPU.

model, tokenizer, rows = load(job)
masks = [[1] * len(row) for row in rows]
oneshot(
    model=model,
    processor=tokenizer,
    dataset=Dataset.from_dict({"input_ids": rows, "attention_mask": masks}),
    recipe=RECIPES[recipe](),
    num_calibration_samples=job.samples,
    max_seq_length=job.seq_len,
    shuffle_calibration_samples=False,
    **settings,
)
model.save_pretrained(job.out, save_compressed=True)
tokenizer.save_pretrained(job.out)
