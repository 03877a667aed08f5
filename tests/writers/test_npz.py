"""The npz target, against torch's `quantize_dynamic` and the arithmetic of AMD's QLinear."""

import copy
import os
import re
import shutil
import subprocess
import sys

import models
import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    SMOL,
    digests,
    distquant,
    distquant_process,
    refusal,
    relative_error,
    simulated_logits,
    stored_result,
)
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from distquant.quant.plan import RECIPES
from distquant.quant.rounding import round_input
from distquant.writers import npz

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*deprecated")
DynamicLinear = torch.ao.nn.quantized.dynamic.Linear
REFUSED = {
    "opt-350m": "Use another size",
    "mixtral": "experts",
    "qwen3_moe": "experts",
    "qwen3_moe-mixed": "experts",
}
ACCEPTED = [name for name in models.CONFIGS if name not in REFUSED]


def export(model, run, *flags):
    distquant("quantize", model, "--out", run, "--export", "npz", *flags)
    (folder,) = (run / "exports").iterdir()
    return folder


def language_model(folder):
    """Load a model, without Gemma 3's vision tower."""
    model = models.load(folder)
    if model.config.model_type != "gemma3":
        return model
    text_model = AutoModelForCausalLM.from_config(model.config.text_config)
    text_model.model = model.model.language_model
    text_model.lm_head = model.lm_head
    return text_model


def quantized_by_torch(model):
    """Return the model after torch's `quantize_dynamic`."""
    # torch swaps only plain Linears, so GPT-2's and Falcon's own classes become those first.
    for path, module in list(model.named_modules()):
        if isinstance(module, Conv1D | nn.Linear) and type(module) is not nn.Linear:
            weight = module.weight.t() if isinstance(module, Conv1D) else module.weight
            out_features, in_features = weight.shape
            plain = nn.Linear(in_features, out_features)
            plain.weight = nn.Parameter(weight.contiguous())
            plain.bias = module.bias
            model.set_submodule(path, plain)
    return torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, torch.qint8, inplace=True)


def amds_arrays(model):
    """Yield each quantized layer's path, and the arrays that AMD's script saves of it."""
    for path, module in model.named_modules():
        if type(module) is DynamicLinear:
            weight, bias = module._packed_params._weight_bias()
            assert (module.out_features, module.in_features) == weight.shape
            arrays = {"weight_q": weight.int_repr().numpy(), "weight_scale": weight.q_scale()}
            if bias is not None:
                arrays["bias"] = bias.detach().numpy()
            yield path, arrays


def assert_same_files(folder, model, scratch):
    """Save a quantized model's layers as AMD does, and compare the export's files with those."""
    scratch.mkdir()
    for path, arrays in amds_arrays(model):
        np.savez(scratch / f"{path}.npz", **arrays)
    assert digests(folder / "weights") == digests(scratch)


class NpuLinear(nn.Module):
    """A layer that computes as the NPU does, with one input scale a call and INT32 sums."""

    def __init__(self, weight_q, weight_scale, bias=0):
        super().__init__()
        self.codes = weight_q.astype(np.int32)
        self.scale = np.float32(weight_scale)
        self.bias = bias

    def forward(self, inputs):
        rows = inputs.detach().numpy()
        step = np.abs(rows).max() / 128
        input_codes = np.clip(np.round(rows / step), -128, 127).astype(np.int32)
        sums = input_codes @ self.codes.T
        return torch.from_numpy(sums.astype(np.float32) * (step * self.scale) + self.bias)


def rebuilt_as_documented(folder):
    """Load an export with the function that the target's page shows."""
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/targets/npz.md").read_text(), re.S)
    scope = {}
    exec(code, scope)
    return scope["load_export"](folder)


@pytest.mark.parametrize("name", ACCEPTED)
@pytest.mark.slow
def test_unsmoothed_files_equal_torchs(name, tiny, tmp_path):
    folder = export(tiny(name), tmp_path / "run", "--smooth", "none")
    assert_same_files(folder, quantized_by_torch(language_model(tiny(name))), tmp_path / "torch")
    distquant("verify", folder)


@pytest.mark.slow
def test_a_real_model_equals_torchs(tmp_path):
    folder = export(SMOL, tmp_path / "run", "--smooth", "none")
    assert len(list((folder / "weights").iterdir())) == 211
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    assert_same_files(folder, quantized_by_torch(model), tmp_path / "torch")


@pytest.mark.parametrize(
    "name",
    [
        "llama-biased-tied",
        "qwen3",
        "gpt2",
        "falcon-40b",
        "opt",
        "bloom",
        "gemma2",
        "gemma3",
        "phi3",
    ],
)
@pytest.mark.slow
def test_the_export_alone_gives_the_simulated_logits(name, tiny, data, tmp_path):
    folder = export(tiny(name), tmp_path, *data, "--pth")
    distquant("verify", folder)
    tokens = models.some_tokens()
    simulated = simulated_logits(stored_result(tmp_path), tokens)
    error = relative_error(simulated, models.load(tiny(name))(tokens).logits)
    assert 0 < error < 0.3

    rebuilt = rebuilt_as_documented(folder)
    pickled = torch.load(folder / "quantized.pth", weights_only=False)
    assert_same_files(folder, pickled, tmp_path / "pickled")
    logits = []
    for model in (rebuilt, pickled):
        for path, arrays in list(amds_arrays(model)):
            model.set_submodule(path, NpuLinear(**arrays))
        logits.append(model(tokens).logits.detach())
    assert torch.equal(*logits)
    # Float sums in place of integer ones flip an input's code now and then.
    assert relative_error(logits[0], simulated) < 0.5 * error


@pytest.mark.slow
def test_the_pickle_needs_no_distquant_and_is_reproducible(tiny, tmp_path):
    model = tiny("llama-biased-tied", dtype=torch.bfloat16)
    flags = ("--smooth", "none", "--pth")
    folder = export(model, tmp_path / "a", *flags)
    distquant_process(
        "quantize", model, "--out", tmp_path / "b", "--export", "npz", *flags, PYTHONHASHSEED="7"
    )
    assert digests(folder) == digests(tmp_path / "b/exports" / folder.name)

    script = (
        "import sys, torch; sys.modules['distquant'] = None\n"
        "model = torch.load(sys.argv[1], weights_only=False)\n"
        "tokens = model.generate(torch.arange(1, 9)[None], max_new_tokens=4, do_sample=False)\n"
        "torch.save((tokens, model(tokens).logits.detach()), sys.argv[2])"
    )
    command = [sys.executable, "-c", script, folder / "quantized.pth", tmp_path / "logits.pt"]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    tokens, logits = torch.load(tmp_path / "logits.pt")
    assert tokens.shape == (1, 12)
    torch.testing.assert_close(logits, quantized_by_torch(models.load(model))(tokens).logits)


def test_the_pickle_holds_torchs_own_modules(tiny, tmp_path):
    folder = export(tiny("qwen2"), tmp_path, "--smooth", "none", "--pth")
    assert b"distquant" not in (folder / "quantized.pth").read_bytes()
    ours = torch.load(folder / "quantized.pth", weights_only=False)
    torchs = quantized_by_torch(models.load(tiny("qwen2"))).eval()
    assert repr(ours) == repr(torchs) and not ours.training
    torch.testing.assert_close(dict(ours.named_buffers()), dict(torchs.named_buffers()))
    torch.testing.assert_close(dict(ours.named_parameters()), dict(torchs.named_parameters()))
    # Submodules compare by identity, so they are left out.
    our_attributes = {**vars(ours.lm_head), "_modules": None}
    torchs_attributes = {**vars(torchs.lm_head), "_modules": None}
    assert our_attributes == torchs_attributes


@pytest.mark.parametrize("tokens", [1, 20])
def test_inputs_are_rounded_as_on_the_npu(tokens):
    inputs = torch.randn(4, tokens, 64, generator=torch.Generator().manual_seed(0))
    identity = NpuLinear(np.eye(64), 1.0)
    expected = torch.cat([identity(sequence) for sequence in inputs.split(1)])
    assert torch.equal(round_input(inputs, RECIPES["int8-npu"].layer.input, None), expected)


def test_contents_lists_every_array(tiny, tmp_path):
    folder = export(tiny("gptj"), tmp_path, "--smooth", "none")
    entries = {entry.name: entry for entry in npz.contents(folder)}
    for path in (folder / "weights").iterdir():
        arrays = dict(np.load(path))
        for key, array in arrays.items():
            entry = entries.pop(f"{path.stem}.{key}")
            assert entry.dtype == array.dtype
            assert entry.shape == array.shape
            assert entry.size == array.nbytes
            scale = arrays["weight_scale"]
            assert entry.scales == (None if key == "bias" else (scale, scale))
    assert entries.keys() == load_file(folder / "floats.safetensors").keys()


@pytest.mark.parametrize(
    ("tensor", "value"),
    [
        ("h.1.mlp.fc_in.weight", torch.nan),
        ("lm_head.weight", torch.nan),
        ("lm_head.bias", torch.inf),
        ("wte.weight", -torch.inf),
        ("ln_f.bias", torch.nan),
    ],
)
def test_non_finite_weights_are_refused(tensor, value, tiny, tmp_path):
    model = shutil.copytree(tiny("gptj"), tmp_path / "model")
    tensors = copy.deepcopy(load_file(model / "model.safetensors"))
    full_name = next(name for name in tensors if name.endswith(tensor))
    tensors[full_name].view(-1)[5] = value
    save_file(tensors, model / "model.safetensors")
    flags = ("--out", tmp_path / "run", "--export", "npz", "--smooth", "none")
    assert "non-finite" in distquant("quantize", model, *flags, status=2).err
    assert not list((tmp_path / "run").rglob("*.npz"))


@pytest.mark.parametrize(("name", "message"), REFUSED.items())
def test_what_amds_flow_lacks_is_refused(name, message, tiny, data, tmp_path):
    assert message in refusal("quantize", tiny(name), "--out", tmp_path, "--export", "npz", *data)


def test_a_vision_model_gives_its_language_model_and_says_so(tiny, tmp_path):
    flags = ("--out", tmp_path, "--export", "npz", "--smooth", "none")
    assert "language model only" in distquant("quantize", tiny("gemma3"), *flags).out


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (("--recipe", "w8"), "npz:int8-npu"),
        (("--kv-cache", "int8"), "Leave out"),
        (("--keep-float", "down_proj"), "Leave out --keep-float"),
    ],
)
def test_what_the_files_cannot_hold_is_refused(flags, remedy, tiny, data, tmp_path):
    assert remedy in refusal(
        "quantize", tiny(), "--out", tmp_path, "--export", "npz", *data, *flags
    )
