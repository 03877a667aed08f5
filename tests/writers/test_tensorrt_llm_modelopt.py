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
    """One export that both ModelOpt and distquant make, of the tiny model `name`."""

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
    # ModelOpt would give one rank all of `up` and the other all of `gate`, though each needs both.
    Job("phi3", tp=1),
    *map(Job, ("gpt2", "gptj", "falcon-rw", "falcon-7b", "falcon-40b", "falcon-11b")),
]
INT8 = Job("llama", "int8-static")
SMOOTHED = Job("gptj", "int8-smoothed")
AWQ = Job("llama", "w4")
HF = Job("llama", tp=1, target="hf", kv_cache=True)


@pytest.fixture(scope="module")
def model_of(tiny):
    """A function that returns the folder of a job's model."""
    changes = {
        "gpt2": {"scale_attn_by_inverse_layer_idx": False},
        "gemma3_text": {"rope_scaling": None},
    }
    # This is wide enough for groups of 128 on two ranks.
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
    """A function that runs a job in distquant, and returns the folder of its export."""

    def export(job, *flags):
        request = f"{job.target}:{job.recipe.replace('smoothed', 'static')}"
        flags += ("--export", request, "--tp", job.tp, "--pp", job.pp)
        if job.kv_cache:
            flags += ("--kv-cache", "fp8")
        distquant("quantize", model_of(job), "--out", tmp_path / str(job), *data, *flags)
        (folder,) = (tmp_path / str(job) / "exports").iterdir()
        return folder

    return export


def tensors(folder):
    """Return an export's tensors, by the file's stem (such as `rank0`) and the tensor's name."""
    by_key = {}
    for path in folder.glob("*.safetensors"):
        for name, tensor in load_file(path).items():
            by_key[path.stem, name] = tensor
    return by_key


def shapes_and_types(folder):
    return {key: (tensor.shape, tensor.dtype) for key, tensor in tensors(folder).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def assert_same(name, got, want):
    """Require equal bits, except in calibrated scales: we pad batches, and ModelOpt doesn't."""
    if want.dtype == torch.float16:  # ModelOpt exports a float32 model as float16.
        got = got.half()
    assert got.dtype == want.dtype, name
    calibrated = name.endswith(("activation_scaling_factor", "input_scale", "k_scale", "v_scale"))
    tolerance = 1e-5 if calibrated else 0
    torch.testing.assert_close(got.float(), want.float(), rtol=tolerance, atol=0, msg=name)


def corrected_tensors(job, folder):
    """Return ModelOpt's tensors, with its faults mended and what it leaves to the loader done."""
    corrected = {}
    for (rank, name), tensor in tensors(folder).items():
        if name == "lm_head.bias":  # ModelOpt forgets to pad it to a rank's 151 rows.
            tensor = torch.nn.functional.pad(tensor, (0, 151 - len(tensor)))
        if job.name == "gptj" and rank == "rank1" and name.endswith("mlp.proj.bias"):
            tensor = torch.zeros_like(tensor)  # The loader clears this bias.
        if job.name == "falcon-rw" and "_layernorm" in name:  # ModelOpt swaps the two norms.
            old, new = ("input_", "post_") if "input_" in name else ("post_", "input_")
            name = name.replace(old, new)
        corrected[rank, name] = tensor
        if job.name.startswith("gemma") and "vocab_embedding" in name:
            corrected[rank, "lm_head.weight"] = tensor  # The loader copies the tied head.
    return corrected


def assert_same_config(job, got, want):
    """Require the keys that both configs have to be equal, except for known differences."""
    assert got["quantization"]["quant_algo"] == want["quantization"]["quant_algo"]
    different = {"producer", "dtype", "logits_dtype", "quantization"}
    if job.name == "phi3":
        # ModelOpt counts both halves of `fc`, which `swiglu` would double again.
        want["intermediate_size"] //= 2
    if job.name in ("gemma2", "gemma3_text"):
        # ModelOpt has another name for the same function.
        different.add("hidden_act")
    if job.name in ("gpt2", "gptj", "falcon-rw", "bloom"):
        # ModelOpt mislabels these families unless TensorRT-LLM is installed.
        different.update(("architecture", "position_embedding_type", "hidden_act"))

    shared = (got.keys() & want.keys()) - different
    assert len(shared) >= 12
    assert {key: got[key] for key in shared} == {key: want[key] for key in shared}


@pytest.mark.parametrize("job", WHOLE, ids=str)
def test_every_tensor_equals_modelopts(job, ours, modelopt):
    our_folder = ours(job)
    their_folder = modelopt / str(job)
    got = tensors(our_folder)
    want = corrected_tensors(job, their_folder)
    assert got.keys() == want.keys()
    for (rank, name), tensor in want.items():
        assert_same(name, got[rank, name], tensor)
    assert_same_config(job, config_of(our_folder), config_of(their_folder))


def test_static_int8_equals_modelopts(ours, modelopt):
    got = tensors(ours(INT8, "--smooth", "none"))
    for (rank, name), tensor in tensors(modelopt / str(INT8)).items():
        our_tensor = got.pop((rank, name))
        if name.endswith("activation_scaling_factor"):  # Our input scales leave headroom.
            assert 0.999 < our_tensor / tensor < 3
        else:
            assert_same(name, our_tensor, tensor)
    # All that is left of ours is smoothers that do nothing.
    assert all("prequant" in name and (tensor == 1).all() for (_, name), tensor in got.items())


def test_the_explicit_smoother_equals_modelopts(ours, modelopt):
    """ModelOpt has a vector at every site. We have one only where no scale can be folded."""
    got = tensors(ours(SMOOTHED, "--alpha", 0.5))
    want = corrected_tensors(SMOOTHED, modelopt / str(SMOOTHED))
    our_shapes = {key: tensor.shape for key, tensor in got.items()}
    assert our_shapes == {key: tensor.shape for key, tensor in want.items()}

    tolerances = {"prequant_scaling_factor": 1e-3, "weights_scaling_factor": 1e-4}
    for rank in ("rank0", "rank1"):
        for layer in range(3):
            module = f"transformer.layers.{layer}.mlp.proj"
            for kind, rtol in tolerances.items():
                key = (rank, f"{module}.{kind}")
                torch.testing.assert_close(got[key], want[key].float(), rtol=rtol, atol=0)
            key = (rank, f"{module}.weight")
            assert (got[key] != want[key]).float().mean() < 1e-3


def test_awq_has_modelopts_layout(ours, modelopt):
    """ModelOpt searches for scales in another way, so its codes differ from ours.

    Our reader, which undoes our packing exactly, must find the model's weights in its files.
    """
    our_folder = ours(AWQ, "--group-size", 128, "--dtype", "float16")
    their_folder = modelopt / str(AWQ)
    assert shapes_and_types(our_folder) == shapes_and_types(their_folder)
    our_labels = config_of(our_folder)["quantization"]
    their_labels = config_of(their_folder)["quantization"]
    for key in ("quant_algo", "group_size", "has_zero_point", "pre_quant_scale"):
        assert our_labels[key] == their_labels[key]

    result = stored_result(our_folder.parent.parent)
    read = read_back(their_folder, result.shapes(), LayoutOptions(tp=2))
    theirs = dict(read(0))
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
    # We give each fused group one scale, the largest of those that ModelOpt gives its layers.
    for layer in range(3):
        for parent, group in (("self_attn", ("q", "k", "v")), ("mlp", ("gate", "up"))):
            modules = [f"model.layers.{layer}.{parent}.{role}_proj" for role in group]
            largest = max(want[f"{module}.weight_scale"] for module in modules)
            for module in modules:
                if want[f"{module}.weight_scale"] != largest:
                    del want[f"{module}.weight"]  # Its codes are on a scale of their own.
                want[f"{module}.weight_scale"] = largest
    assert sum(tensor.dtype == torch.float8_e4m3fn for tensor in want.values()) == 4 * 3
    for name, tensor in want.items():
        assert_same(name, got[name], tensor.reshape(1) if "scale" in name else tensor)


def test_the_one_kv_scale_is_the_larger_of_modelopts_two(ours, modelopt):
    """ModelOpt's scales are from its Hugging Face export, since its rank files raise them to 1."""
    got = tensors(ours(Job("llama", kv_cache=True)))
    want = load_file(modelopt / str(HF) / "model.safetensors")
    for layer in range(3):
        attention = f"model.layers.{layer}.self_attn"
        larger = max(want[f"{attention}.k_proj.k_scale"], want[f"{attention}.v_proj.v_scale"])
        for rank in ("rank0", "rank1"):
            scale = got[rank, f"transformer.layers.{layer}.attention.kv_cache_scaling_factor"]
            assert_same("k_scale", scale, larger.reshape(1))
