"""Both of TensorRT-LLM's layouts against NVIDIA ModelOpt, calibrated on the same tokens."""

import json
from dataclasses import asdict, dataclass

import models
import pytest
import torch
from environments import run_modelopt
from helpers import distquant, relative_error, stored_result
from safetensors.torch import load_file

from distquant.config import LayoutOptions
from distquant.writers.tensorrt_llm import read_back

pytestmark = pytest.mark.slow


@dataclass(frozen=True)
class Job:
    name: str
    recipe: str = "fp8"
    tp: int = 2
    pp: int = 1
    target: str = "tensorrt-llm"
    kv_cache: bool = False

    def __str__(self):
        return f"{self.name}-{self.target}-{self.recipe}-tp{self.tp}-pp{self.pp}"


# ModelOpt exports neither OPT nor Qwen3-MoE in this layout.
WHOLE = [
    Job("llama", pp=3),
    Job("llama", "fp8-dynamic"),
    Job("llama-biased-tied", tp=4),
    *map(Job, ("mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "bloom", "mixtral")),
    # On two ranks it gives one all of `up` and the other all of `gate`, though each needs both.
    Job("phi3", tp=1),
    *map(Job, ("gpt2", "gptj", "falcon-rw", "falcon-7b", "falcon-40b", "falcon-11b")),
]
INT8 = Job("llama", "int8-static")
SMOOTHED = Job("gptj", "int8-smoothed")
AWQ = Job("llama", "w4")
HF = Job("llama", tp=1, target="hf", kv_cache=True)


@pytest.fixture(scope="module")
def model_of(tiny):
    changes = {
        "gpt2": {"scale_attn_by_inverse_layer_idx": False},
        "gemma3_text": {"rope_scaling": None},
    }
    # Wide enough for groups of 128 on two ranks.
    wide = {"hidden_size": 256, "intermediate_size": 512, "num_key_value_heads": 4}

    def folder(job):
        if job == AWQ:
            return tiny(job.name, num_hidden_layers=1, **wide)
        return tiny(job.name, vocab_size=301, **changes.get(job.name, {}))

    return folder


@pytest.fixture(scope="module")
def modelopt(model_of, tmp_path_factory):
    """A folder with ModelOpt's export for each job."""
    out = tmp_path_factory.mktemp("modelopt")
    rows = [models.tokenizer()(text)["input_ids"][:64] for text in models.TEXTS[:12]]
    jobs = [
        asdict(job) | {"model": str(model_of(job)), "out": str(out / str(job))}
        for job in (*WHOLE, INT8, SMOOTHED, AWQ, HF)
    ]
    run_modelopt(out, rows=rows, jobs=jobs)
    return out


@pytest.fixture
def ours(model_of, data, tmp_path):
    def export(job, *flags):
        request = f"{job.target}:{job.recipe.replace('smoothed', 'static')}"
        flags += ("--export", request, "--tp", job.tp, "--pp", job.pp)
        flags += ("--kv-cache", "fp8") if job.kv_cache else ()
        distquant("quantize", model_of(job), "--out", tmp_path / str(job), *data, *flags)
        (folder,) = (tmp_path / str(job) / "exports").iterdir()
        return folder

    return export


def tensors(folder):
    files = folder.glob("*.safetensors")
    return {(p.stem, name): tensor for p in files for name, tensor in load_file(p).items()}


def assert_same(name, got, want):
    """Bit for bit, but for calibrated scales: we run padded batches, and ModelOpt single rows."""
    if want.dtype == torch.float16:  # it exports a float32 model as float16
        got = got.half()
    assert got.dtype == want.dtype, name
    calibrated = name.endswith(("activation_scaling_factor", "input_scale", "k_scale", "v_scale"))
    tolerance = 1e-5 if calibrated else 0
    torch.testing.assert_close(got.float(), want.float(), rtol=tolerance, atol=0, msg=name)


@pytest.mark.parametrize("job", WHOLE, ids=str)
def test_every_tensor_equals_modelopts(job, ours, modelopt):
    folders = ours(job), modelopt / str(job)
    got, want = map(tensors, folders)
    if job.name.startswith("gemma"):  # it leaves the loader to copy this head from the embedding
        want |= {(r, "lm_head.weight"): t for (r, n), t in want.items() if "vocab_embedding" in n}
    assert got.keys() == want.keys()
    for (rank, name), tensor in want.items():
        if name == "lm_head.bias":  # ModelOpt forgets to pad it
            tensor = torch.nn.functional.pad(tensor, (0, 151 - len(tensor)))
        if job.name == "gptj" and rank == "rank1" and name.endswith("mlp.proj.bias"):
            tensor = torch.zeros_like(tensor)  # as the loader does
        if job.name == "falcon-rw" and "_layernorm" in name:  # it takes each norm for the other
            old, new = ("input_", "post_") if "input_" in name else ("post_", "input_")
            name = name.replace(old, new)
        assert_same(name, got[rank, name], tensor)

    got, want = (json.loads((folder / "config.json").read_text()) for folder in folders)
    assert got["quantization"]["quant_algo"] == want["quantization"]["quant_algo"]
    different = {"producer", "dtype", "logits_dtype", "quantization"}
    if job.name == "phi3":  # it counts both halves of `fc`, which `swiglu` would double again
        want["intermediate_size"] //= 2
    if job.name in ("gemma2", "gemma3_text"):  # another name for the same function
        different.add("hidden_act")
    if job.name in (
        "gpt2",
        "gptj",
        "falcon-rw",
        "bloom",
    ):  # it mislabels these without TensorRT-LLM
        different |= {"architecture", "position_embedding_type", "hidden_act"}
    shared = (got.keys() & want.keys()) - different
    assert len(shared) >= 12 and {k: got[k] for k in shared} == {k: want[k] for k in shared}


def test_static_int8_equals_modelopts(ours, modelopt):
    got, want = tensors(ours(INT8, "--smooth", "none")), tensors(modelopt / str(INT8))
    for key, tensor in want.items():
        if key[1].endswith("activation_scaling_factor"):  # ours leave headroom
            assert 0.999 < got.pop(key) / tensor < 3
        else:
            assert_same(key[1], got.pop(key), tensor)
    assert all("prequant" in name and (tensor == 1).all() for (_, name), tensor in got.items())


def test_the_explicit_smoother_equals_modelopts(ours, modelopt):
    """It has a vector at every site. We have one only where no scale can be folded."""
    got, want = tensors(ours(SMOOTHED, "--alpha", 0.5)), tensors(modelopt / str(SMOOTHED))
    assert {k: t.shape for k, t in got.items() if "lm_head.bias" not in k} == {
        k: t.shape for k, t in want.items() if "lm_head.bias" not in k
    }
    tolerances = {"prequant_scaling_factor": 1e-3, "weights_scaling_factor": 1e-4}
    for rank in ("rank0", "rank1"):
        for layer in range(3):
            module = f"transformer.layers.{layer}.mlp.proj"
            for kind, rtol in tolerances.items():
                key = rank, f"{module}.{kind}"
                torch.testing.assert_close(got[key], want[key].float(), rtol=rtol, atol=0)
            key = rank, f"{module}.weight"
            assert (got[key] != want[key]).float().mean() < 1e-3


def test_awq_has_modelopts_layout(ours, modelopt):
    """Its search is another, so the codes differ. Our reader, which undoes our packing exactly,
    must find the model's weights in its files."""
    folders = ours(AWQ, "--group-size", 128, "--dtype", "float16"), modelopt / str(AWQ)
    got, want = ({k: (t.shape, t.dtype) for k, t in tensors(f).items()} for f in folders)
    assert got == want
    got, want = (json.loads((f / "config.json").read_text())["quantization"] for f in folders)
    for key in ("quant_algo", "group_size", "has_zero_point", "pre_quant_scale"):
        assert got[key] == want[key]

    result = stored_result(folders[0].parent.parent)
    theirs = dict(read_back(folders[1], result.shapes(), LayoutOptions(tp=2))(0))
    for role in ("q", "k", "v", "o", "gate", "up", "down"):
        weight = theirs[f"{role}.weight"] / theirs.get(f"{role}.smoother", 1)
        # Rounding to 4 bits costs about 0.12, and any other order of codes about 1.4.
        assert relative_error(weight, result.source.block(0)[f"{role}.weight"]) < 0.2, role


def test_hf_fp8_equals_modelopts(ours, modelopt):
    got = load_file(ours(HF) / "model.safetensors")
    want = {
        name.replace("k_proj.k_", "k_").replace("v_proj.v_", "v_"): tensor
        for name, tensor in load_file(modelopt / str(HF) / "model.safetensors").items()
    }
    assert got.keys() == want.keys()
    for layer in range(3):
        for parent, group in (("self_attn", ("q", "k", "v")), ("mlp", ("gate", "up"))):
            modules = [f"model.layers.{layer}.{parent}.{role}_proj" for role in group]
            largest = max(want[f"{module}.weight_scale"] for module in modules)
            for module in modules:
                if want[f"{module}.weight_scale"] != largest:
                    del want[f"{module}.weight"]  # its codes are on a scale of their own
                want[f"{module}.weight_scale"] = largest
    assert sum(tensor.dtype == torch.float8_e4m3fn for tensor in want.values()) == 4 * 3
    for name, tensor in want.items():
        assert_same(name, got[name], tensor.reshape(1) if "scale" in name else tensor)


def test_the_one_kv_scale_is_the_larger_of_modelopts_two(ours, modelopt):
    """Those of its Hugging Face export: in its rank files it raises them to 1."""
    got = tensors(ours(Job("llama", kv_cache=True)))
    want = load_file(modelopt / str(HF) / "model.safetensors")
    for layer in range(3):
        larger = max(want[f"model.layers.{layer}.self_attn.{r}_proj.{r}_scale"] for r in "kv")
        for rank in ("rank0", "rank1"):
            scale = got[rank, f"transformer.layers.{layer}.attention.kv_cache_scaling_factor"]
            assert_same("k_scale", scale, larger.reshape(1))
