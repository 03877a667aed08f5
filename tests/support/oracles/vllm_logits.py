"""Runs exports in vLLM's engine. Each line of input is `[FOLDER, PROMPTS, ANSWER_FILE]` in JSON,
and a line of output follows once that file is written. With no prompts, it only loads the export.
"""

import ctypes
import gc
import importlib
import json
import os
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path

# conda-forge's oneDNN needs a newer libstdc++ than the system's, which torch would load first.
ctypes.CDLL(f"{sys.prefix}/dnnl/lib/libstdc++.so.6", ctypes.RTLD_GLOBAL)

import torch  # noqa: E402
from vllm import LLM, SamplingParams  # noqa: E402
from vllm.model_executor.model_loader import DefaultModelLoader, base_loader  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402
from vllm_stand_ins import USED, add_stand_ins, allow_building_anything  # noqa: E402

TIMEOUT = 600
LONGEST = 64


def is_weight_only(module):
    """ModelOpt's loader gives such a layer an input scale too, which nothing reads."""
    spec = getattr(getattr(module, "quant_method", None), "spec", None)
    return spec is not None and spec.activation is None


def loaded_scales(model):
    """Those that calibration found. FP8 hides a wrong one, if it is off by a power of two."""
    scales = set()
    for module in (each for each in model.modules() if not is_weight_only(each)):
        for name in ("input_scale", "input_global_scale", "w13_input_scale", "w2_input_scale"):
            if isinstance(scale := getattr(module, name, None), torch.Tensor):
                scales |= set(scale.flatten().tolist())
        if "cache" in USED and hasattr(module, "_k_scale_float"):
            scales |= {module._k_scale_float, module._v_scale_float}
    return sorted(scales)


class Loaded(Exception):
    """Ends an engine's start, with the model whose weights it has loaded."""


def only_load(folder):
    """For a model that vLLM has no kernels for on a CPU. The loader is still its own."""

    def stop(model, *_, **__):
        raise Loaded(model)

    allow_building_anything()
    base_loader.process_weights_after_loading = stop
    try:
        start(folder)
    except Loaded as loaded:
        return {"scales": loaded_scales(loaded.args[0])}


def start(folder):
    return LLM(
        folder,
        dtype="float32",
        enforce_eager=True,
        max_model_len=LONGEST,
        max_num_seqs=1,
        max_num_batched_tokens=LONGEST,
        kv_cache_memory_bytes=8 << 20,
        gpu_memory_utilization=0.05,
        enable_prefix_caching=False,
        distributed_executor_backend="uni",
        # Fails on any parameter that the files leave unset. It is off for quantized models.
        model_loader_extra_config={"enable_weights_track": True},
        language_model_only=True,
    )


def run(folder, prompts):
    engine = start(folder)
    (model,) = engine.apply_model(lambda model: model)
    seen, compute = [], model.compute_logits

    def record(*args, **kwargs):
        seen.append(compute(*args, **kwargs))
        return seen[-1].clone()

    model.compute_logits, logits = record, []
    for prompt in prompts:
        seen.clear()
        settings = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, detokenize=False)
        (result,) = engine.generate({"prompt_token_ids": prompt}, settings, use_tqdm=False)
        logits.append(max(seen, key=len)[: len(prompt) - 1])
        # What a user is told must come from the logits that we took.
        steps = zip(result.prompt_logprobs[1:], prompt[1:], strict=True)
        told = torch.tensor([step[token].logprob for step, token in steps])
        taken = logits[-1].log_softmax(-1)[range(len(told)), prompt[1:]]
        torch.testing.assert_close(told, taken, rtol=0, atol=1e-4)
    return {
        "logits": torch.stack(logits),
        "stand_ins": sorted(USED),
        "scales": loaded_scales(model),
    }


def track_by_parameter(
    loader, model, loaded, *args, track=DefaultModelLoader.track_weights_loading, **kwargs
):
    """A shared expert has two names, and vLLM may load it by one and then miss it by the other."""
    if loaded is not None:
        named = dict(model.named_parameters(remove_duplicate=False))
        filled = {id(named[name]) for name in loaded if name in named}
        loaded |= {name for name, parameter in named.items() if id(parameter) in filled}
        # Weight-only NVFP4 experts get input scales too, which nothing reads.
        for prefix, module in model.named_modules():
            if getattr(getattr(module, "quant_method", None), "use_a16", False):
                kinds = ("input_global_scale", "input_scale")
                loaded |= {f"{prefix}.{n}_{kind}" for n in ("w13", "w2") for kind in kinds}
            if is_weight_only(module):
                loaded.add(f"{prefix}.input_scale")
    track(loader, model, loaded, *args, **kwargs)


def answer(folder, prompts, path):
    signal.alarm(TIMEOUT)
    try:
        result = run(folder, prompts) if prompts else only_load(folder)
    except BaseException:
        result = {"error": traceback.format_exc()}
    torch.save(result, path)


def main():
    done = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to stdout
    registry._run_in_subprocess = lambda inspect: inspect()  # or each family imports vLLM again
    DefaultModelLoader.track_weights_loading = track_by_parameter
    add_stand_ins()
    for line in sys.stdin:
        folder, prompts, path = json.loads(line)
        modules = Path(f"{path}.modules")
        gc.freeze()
        if not (child := os.fork()):  # an engine leaves global state behind
            answer(folder, prompts, path)
            modules.write_text(" ".join(sys.modules))
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        print(os.waitstatus_to_exitcode(status), file=done, flush=True)
        for name in modules.read_text().split() if status == 0 else ():
            with suppress(Exception):  # so that the next child needn't import it
                importlib.import_module(name)


if __name__ == "__main__":
    main()
