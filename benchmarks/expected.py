"""The estimates of docs/scaling.md, from the models' configs: python -m benchmarks.expected"""

import json
import tempfile
from pathlib import Path

from benchmarks.harness import header, row
from benchmarks.random_model import SHAPES
from distquant.config import QuantizeConfig
from distquant.engine.timing import ring_seconds
from distquant.pipeline.preflight import check_job

BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MODELS = {
    "Llama-3 8B": SHAPES["8b"] | {"num_hidden_layers": 32, "vocab_size": 128256},
    "Llama-3 70B": SHAPES["70b"] | {"num_hidden_layers": 80, "vocab_size": 128256},
    "DeepSeek-V3": {"model_type": "deepseek_v3", "quantization_config": BLOCK_FP8},
}
GPUS = (1, 2, 8, 16)

blocks = []
header("Model", *(f"{count} H100" for count in GPUS))
for name, settings in MODELS.items():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings | {"dtype": "bfloat16"}))
        config = QuantizeConfig(model=folder, out=f"{folder}/run")
        source = check_job(config, 1).forecast.source
        jobs = [check_job(config, count, source).forecast for count in GPUS]
    rings = (
        ring_seconds(job.needs.time, source.arch.blocks, job.workers, job.span) for job in jobs
    )
    pairs = zip(rings, jobs, strict=True)
    row(
        name,
        *(f"{ring:.0f} s, {job.seconds:.0f} s ({job.workers} x {job.span})" for ring, job in pairs),
    )
    blocks.append((name, jobs[0].needs.time))
header("A block of", "Running, s", "Finishing, s", "Reading, s", "Saving, s", "A hand-off, s")
for name, time in blocks:
    row(name, time.running, time.finishing, time.reading, time.saving, time.hand_off)
