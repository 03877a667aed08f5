"""The configs of some published models, and the jobs on them that docs/scaling.md estimates."""

import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.random_model import SHAPES
from distquant.config import QuantizeConfig
from distquant.pipeline.preflight import DryRun, check_job

_BLOCK_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
MODELS = {
    "llama-8b": SHAPES["8b"] | {"num_hidden_layers": 32, "vocab_size": 128256},
    "llama-70b": SHAPES["70b"] | {"num_hidden_layers": 80, "vocab_size": 128256},
    "deepseek-v3": {"model_type": "deepseek_v3", "quantization_config": _BLOCK_FP8},
}
METHODS: dict[str, dict[str, Any]] = {
    "fp8": {"recipe": "fp8"},
    "nvfp4": {"recipe": "nvfp4", "rounding": "nearest"},
    "gptq": {"recipe": "w4", "rounding": "gptq"},
    "best": {"recipe": "w4", "rounding": "best"},
    "promote": {"recipe": "nvfp4", "rounding": "nearest", "promote_to": "fp8", "max_size": 10**12},
}


def in_float(model_config: dict[str, Any]) -> dict[str, Any]:
    """Return a model's config without its quantization settings.

    A config alone doesn't give the shapes of published codes, so blocks are counted in float.
    """
    return {name: value for name, value in model_config.items() if name != "quantization_config"}


def planned_job(model_config: dict[str, Any], options: dict[str, Any], gpus: int) -> DryRun:
    """Return the dry run of a job in bfloat16, on the default amount of text."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model_config | {"dtype": "bfloat16"}))
        return check_job(QuantizeConfig(model=folder, out=f"{folder}/run", **options), gpus)
