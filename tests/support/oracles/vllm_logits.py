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
from functools import wraps
from pathlib import Path

# conda-forge's oneDNN needs a newer libstdc++ than the system's, which torch would load first.
ctypes.CDLL(f"{sys.prefix}/dnnl/lib/libstdc++.so.6", ctypes.RTLD_GLOBAL)

import torch  # noqa: E402
from vllm import LLM, SamplingParams  # noqa: E402
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts  # noqa: E402
from vllm.model_executor.model_loader import DefaultModelLoader, base_loader  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402
from vllm_format_stand_ins import add_format_stand_ins  # noqa: E402
from vllm_stand_ins import USED, add_stand_ins, allow_building_anything  # noqa: E402

TIMEOUT_SECONDS = 600
MOST_TOKENS = 64
INPUT_SCALES = ("input_scale", "input_global_scale", "w13_input_scale", "w2_input_scale")
vllms_tracking = DefaultModelLoader.track_weights_loading
vllms_expert_loader = RoutedExperts.weight_loader
# This holds the `id` of each of the experts' parameters that has been given a tensor.
FILLED_EXPERTS = set()


def is_weight_only(module):
    """Return whether ModelOpt's loader built this as a layer with unquantized inputs.

    It gives such a layer an input scale too, which nothing reads.
    """
    spec = getattr(getattr(module, "quant_method", None), "spec", None)
    return spec is not None and spec.activation is None


def loaded_scales(model):
    """Return the distinct input and KV scales that vLLM loaded.

    The logits can't check these, since FP8 hides a scale that is off by a power of two.
    """
    scales = set()
    for module in model.modules():
        if is_weight_only(module):
            continue
        for name in INPUT_SCALES:
            scale = getattr(module, name, None)
            if isinstance(scale, torch.Tensor):
                scales.update(scale.flatten().tolist())
        if "cache" in USED and hasattr(module, "_k_scale_float"):
            scales.update([module._k_scale_float, module._v_scale_float])
    return sorted(scales)


class Loaded(Exception):
    """An exception that ends an engine's start, and carries the model that it has loaded."""


def only_load(folder):
    """Run vLLM's own loader and stop there, for a model that it has no kernels for on a CPU."""

    def stop(model, *_, **__):
        raise Loaded(model)

    allow_building_anything()
    base_loader.process_weights_after_loading = stop
    try:
        start_engine(folder)
    except Loaded as loaded:
        return {"scales": loaded_scales(loaded.args[0])}


def start_engine(folder):
    return LLM(
        folder,
        dtype="float32",
        enforce_eager=True,
        max_model_len=MOST_TOKENS,
        max_num_seqs=1,
        max_num_batched_tokens=MOST_TOKENS,
        kv_cache_memory_bytes=8 << 20,
        gpu_memory_utilization=0.05,
        enable_prefix_caching=False,
        distributed_executor_backend="uni",
        # This fails on any parameter that the files leave unset. It is off if quantized.
        model_loader_extra_config={"enable_weights_track": True},
        language_model_only=True,
    )


def run(folder, prompts):
    """Run each prompt through vLLM's engine, and return the logits that it computed."""
    engine = start_engine(folder)
    (model,) = engine.apply_model(lambda model: model)
    compute_logits = model.compute_logits
    recorded = []

    def compute_and_record(*args, **kwargs):
        recorded.append(compute_logits(*args, **kwargs))
        return recorded[-1].clone()

    model.compute_logits = compute_and_record
    all_logits = []
    for prompt in prompts:
        recorded.clear()
        settings = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, detokenize=False)
        (result,) = engine.generate({"prompt_token_ids": prompt}, settings, use_tqdm=False)
        # The longest call was for the whole prompt, and the other for the generated token.
        logits = max(recorded, key=len)[: len(prompt) - 1]
        check_reported_logprobs(result, prompt, logits)
        all_logits.append(logits)
    return {
        "logits": torch.stack(all_logits),
        "stand_ins": sorted(USED),
        "scales": loaded_scales(model),
    }


def check_reported_logprobs(result, prompt, logits):
    """Assert that the log-probabilities which vLLM gives a user come from the recorded logits."""
    next_tokens = prompt[1:]
    steps = zip(result.prompt_logprobs[1:], next_tokens, strict=True)
    reported = torch.tensor([step[token].logprob for step, token in steps])
    from_logits = logits.log_softmax(-1)[range(len(next_tokens)), next_tokens]
    torch.testing.assert_close(reported, from_logits, rtol=0, atol=1e-4)


@wraps(vllms_expert_loader)
def load_expert_and_record(experts, param, *args, **kwargs):
    """Load one expert's tensor. The hybrid Granite's loader doesn't report those that it loads."""
    FILLED_EXPERTS.add(id(param))
    return vllms_expert_loader(experts, param, *args, **kwargs)


def track_without_false_alarms(loader, model, loaded, *args, **kwargs):
    """Run vLLM's check that every parameter was loaded, without those that it wrongly misses."""
    if loaded is not None:
        for name, parameter in model.named_parameters():
            if id(parameter) in FILLED_EXPERTS:
                loaded.add(name)
        loaded.update(aliases_of(loaded, model))
        loaded.update(unread_input_scales(model))
    vllms_tracking(loader, model, loaded, *args, **kwargs)


def aliases_of(names, model):
    """Return every name of these parameters. A shared expert has two, and is loaded by one."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    identities = {id(parameters[name]) for name in names if name in parameters}
    return [name for name, parameter in parameters.items() if id(parameter) in identities]


def unread_input_scales(model):
    """Yield the names of the input scales that vLLM creates for weight-only layers and experts."""
    for prefix, module in model.named_modules():
        if getattr(getattr(module, "quant_method", None), "use_a16", False):
            for matrix in ("w13", "w2"):
                yield f"{prefix}.{matrix}_input_global_scale"
                yield f"{prefix}.{matrix}_input_scale"
        if is_weight_only(module):
            yield f"{prefix}.input_scale"


def write_answer(folder, prompts, answer_file):
    """Run or load one export, and save the result or the traceback in `answer_file`."""
    signal.alarm(TIMEOUT_SECONDS)
    try:
        answer = run(folder, prompts) if prompts else only_load(folder)
    except BaseException:
        answer = {"error": traceback.format_exc()}
    torch.save(answer, answer_file)


def main():
    # vLLM logs to stdout, so the replies get a copy of it, and the logs go to stderr.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # Otherwise each family would import vLLM again, in a new process.
    registry._run_in_subprocess = lambda inspect: inspect()
    DefaultModelLoader.track_weights_loading = track_without_false_alarms
    RoutedExperts.weight_loader = load_expert_and_record
    add_stand_ins()
    add_format_stand_ins()

    for line in sys.stdin:
        folder, prompts, answer_file = json.loads(line)
        imported_modules = Path(f"{answer_file}.modules")
        gc.freeze()
        child = os.fork()  # An engine leaves global state behind.
        if child == 0:
            write_answer(folder, prompts, answer_file)
            imported_modules.write_text(" ".join(sys.modules))
            os._exit(0)

        _, status = os.waitpid(child, 0)
        print(os.waitstatus_to_exitcode(status), file=replies, flush=True)
        if status == 0:
            # What this child imported is imported here too, so that the next child needn't.
            for name in imported_modules.read_text().split():
                with suppress(Exception):
                    importlib.import_module(name)


if __name__ == "__main__":
    main()
