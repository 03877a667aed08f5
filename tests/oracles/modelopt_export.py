"""Quantize and export with NVIDIA ModelOpt, in its own environment. Takes a JSON file of jobs."""

import copy
import json
import sys
from dataclasses import replace
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.trtllm import model_config_export
from transformers import AutoModelForCausalLM

RECIPES = {
    "fp8": mtq.FP8_DEFAULT_CFG,
    "fp8-dynamic": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
    "int8-static": mtq.INT8_DEFAULT_CFG,
    "w4": mtq.INT4_AWQ_CFG,
    "int8-smoothed": mtq.INT8_SMOOTHQUANT_CFG
    | {"algorithm": {"method": "smoothquant", "alpha": 0.5}},
}
write_config = model_config_export.convert_to_tensorrt_llm_config


def config_of_any_family(model, *args, **kwargs):
    """For GPT-J and Falcon this step needs TensorRT-LLM itself. The tensors don't depend on it."""
    if model.layers[0].decoder_type in ("gptj", "falcon"):
        model = copy.copy(model)
        model.layers = [replace(layer, decoder_type="llama") for layer in model.layers]
    return write_config(model, *args, **kwargs)


def run(job, rows):
    def calibrate(model):
        for row in rows:
            model(torch.tensor([row]), use_cache=False)

    recipe = copy.deepcopy(RECIPES[job["recipe"]])
    if job["kv_cache"]:
        recipe["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    model = mtq.quantize(AutoModelForCausalLM.from_pretrained(job["model"]), recipe, calibrate)
    if job["target"] == "hf":
        export_hf_checkpoint(model, export_dir=job["out"])
    else:
        model_config_export.export_tensorrt_llm_checkpoint(
            model,
            export_dir=job["out"],
            inference_tensor_parallel=job["tp"],
            inference_pipeline_parallel=job["pp"],
        )


model_config_export.convert_to_tensorrt_llm_config = config_of_any_family
request = json.loads(Path(sys.argv[1]).read_text())
with torch.no_grad():
    for job in request["jobs"]:
        run(job, request["rows"])
