"""A third-party checkpoint: each label and scale is used as a server would, or is refused.

The checkpoints are written here, with compressed-tensors' own presets as their labels.
"""

import json
import shutil
from dataclasses import replace
from functools import partial

import models
import pytest
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from helpers import relative_error
from safetensors.torch import load_file
from vllm_environment import running_vllm

from distquant.errors import UserError
from distquant.model.formats.hub import locate
from distquant.model.formats.packing import pack_fp4
from distquant.model.opening import open_source
from distquant.quant.formats import InputFormat
from distquant.quant.numbers import NUMBERS
from distquant.quant.rounding import round_input
from distquant.quant.third_party import read_third_party

BLOCK = "model.layers.1."
UP = f"{BLOCK}mlp.up_proj"
CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor"}


def group(preset, targets=("Linear",), **changes):
    """Return one of compressed-tensors' presets as an entry of `config_groups`."""
    scheme = preset_name_to_scheme(preset, list(targets))
    return json.loads(scheme.model_dump_json()) | changes


def labels(*groups, **changes):
    """Return compressed-tensors' labels with these groups."""
    named = {f"group_{number}": entry for number, entry in enumerate(groups)}
    stated = {"quant_method": "compressed-tensors", "config_groups": named, "ignore": ["lm_head"]}
    return stated | changes


def fp8(weight, per_row=True):
    peak = weight.abs().amax(1, keepdim=True) if per_row else weight.abs().max().view(1)
    return {"weight": (weight / peak * 448).to(torch.float8_e4m3fn), "weight_scale": peak / 448}


def static_fp8(weight):
    return fp8(weight, per_row=False) | {"input_scale": weight.abs().max().view(1)}


def mxfp8(weight):
    groups = weight.unflatten(1, (-1, 32))
    powers = (groups.abs().amax(2) / 448).log2().ceil()
    codes = (groups / 2 ** powers[..., None]).flatten(1).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": (powers + 127).to(torch.uint8)}


def nvfp4(weight):
    global_scale = (448 * 6 / weight.abs().max()).view(1)
    groups = weight.unflatten(1, (-1, 16)) * global_scale
    scale = (groups.abs().amax(2) / 6).clamp(max=448).to(torch.float8_e4m3fn)
    codes = NUMBERS["fp4"].nearest(groups / scale.float()[..., None]).flatten(1)
    return {
        "weight_packed": pack_fp4(codes),
        "weight_scale": scale,
        "weight_global_scale": global_scale,
        "input_global_scale": global_scale / 100,
    }


def modelopts_nvfp4(weight):
    tensors = nvfp4(weight)
    return {
        "weight": tensors["weight_packed"],
        "weight_scale": tensors["weight_scale"],
        "weight_scale_2": 1 / tensors["weight_global_scale"],
        "input_scale": 1 / tensors["input_global_scale"],
    }


@pytest.fixture
def checkpoint(tiny, tmp_path):
    """Return a function that writes a tiny model with the labels `stated`, and gives its folder.

    `encode` turns each weight whose module ends in `layers` into that module's tensors. `more`
    adds or replaces tensors, and removes those that it maps to None.
    """

    def write(stated, encode, more=None, family="llama", layers="_proj", **sizes):
        def change(tensors):
            for name in [name for name in tensors if name.endswith(f"{layers}.weight")]:
                module = name.removesuffix(".weight")
                for kind, tensor in encode(tensors.pop(name)).items():
                    tensors[f"{module}.{kind}"] = tensor
            tensors.update(more or {})
            return {name: tensor for name, tensor in tensors.items() if tensor is not None}

        folder = shutil.copytree(tiny(family, **sizes), tmp_path / "theirs", dirs_exist_ok=True)
        models.edit_tensors(folder, change)
        models.edit_config(folder, quantization_config=stated)
        return folder

    return write


def opened(folder):
    return open_source(locate(str(folder)), to_quantize=False)


def input_format(model, role):
    return model.plan.layer(1, model.source.arch.block(1).linears[role]).input


DYNAMIC = group("FP8_DYNAMIC")
ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("stated", "words"),
    [
        (labels(DYNAMIC, next_years_label=True), "`next_years_label`"),
        (labels(DYNAMIC | {"output_activations": CACHE}), "`output_activations`"),
        (labels(DYNAMIC, sparsity_config={"format": "sparse-bitmask"}), "`sparsity_config`"),
        (labels(DYNAMIC, ignore=["re:.*up_proj"]), "is quantized, and its labels say in float"),
        (labels(group("FP8_DYNAMIC", ["re:.*attn.*"])), "its labels say in float"),
        (labels(group("W8A8"), format="int-quantized"), "is in fp8, and its labels say int8"),
        (labels(group("FP8")), "for 1 by 64 weights, and its labels say for 64 by 64"),
        (labels(DYNAMIC, kv_cache_scheme=CACHE | {"dynamic": True}), "dynamic scales"),
        (labels(DYNAMIC, kv_cache_scheme=CACHE | {"symmetric": False}), "zero points"),
        (
            labels(DYNAMIC | {"input_activations": CACHE}),
            "lacks model.layers.0.self_attn.q_proj.in",
        ),
        (labels(DYNAMIC | {"input_activations": CACHE | {"strategy": "channel"}}), "per channel"),
        (labels(group("FP8_DYNAMIC", ["re:*"])), "no pattern"),
        (labels(["Linear"]), "must spell out"),
        (
            labels(group("FP8_DYNAMIC", ["re:model.*"]), group("NVFP4", ["re:.*mlp.*"])),
            r"vLLM takes `re:model\.\*` and transformers `re:\.\*mlp\.\*`",
        ),
        ({"quant_method": "fp8", "activation_scheme": "none"}, "`activation_scheme` of none"),
        ({"quant_method": "fp8", "kv_cache_scheme": "static"}, "`kv_cache_scheme`"),
        ({"quant_method": "modelopt", "quant_algo": "FP8_NEW"}, "`quant_algo` of FP8_NEW"),
    ],
)
def test_a_label_that_is_not_used_is_named(stated, words, checkpoint):
    with pytest.raises(UserError, match=words):
        read_third_party(opened(checkpoint(stated, fp8)))


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({f"{UP}.weight": torch.ones(160, 64)}, "up_proj was saved uncompressed"),
        ({f"{UP}.weight": torch.ones(160, 64), f"{UP}.weight_scale": None}, "up_proj is in float"),
        ({f"{UP}.input_scale": ONE}, "up_proj.input_scale, which its labels don't call for"),
        ({f"{UP}.output_scale": ONE}, "up_proj.output_scale"),
        ({f"{UP}.input_zero_point": ONE}, "up_proj.input_zero_point"),
        ({f"{UP}.weight_zero_point": torch.ones(160, 1)}, "up_proj.weight"),
        ({f"{UP}.weight_scale_inv": torch.ones(160, 1)}, "holds both"),
        ({f"{BLOCK}self_attn.k_scale": ONE}, "self_attn.k_scale"),
        ({f"{BLOCK}self_attn.q_scale": ONE}, "self_attn.q_scale"),
        ({"lm_head.input_scale": ONE}, "lm_head.input_scale"),
        ({"lm_head.smooth_scale": ONE}, "lm_head.smooth_scale"),
    ],
)
def test_a_tensor_that_is_not_used_is_named(more, words, checkpoint):
    with pytest.raises(UserError, match=words):
        read_third_party(opened(checkpoint(labels(DYNAMIC), fp8, more)))


def test_what_cannot_change_a_score_is_let_through(checkpoint):
    draft = {f"mtp.fc.{kind}": t for kind, t in static_fp8(torch.ones(4, 4)).items()}
    zeros = {f"{UP}.weight_zero_point": torch.zeros(160, 1), f"{UP}.input_zero_point": 0 * ONE}
    stated = labels(DYNAMIC, sparsity_config={}, version="0.9", global_compression_ratio=1.5)
    assert read_third_party(opened(checkpoint(stated, fp8, draft | zeros))).formats == "FP8 W8A8"


def test_a_heads_inputs_are_rounded_as_its_labels_say(checkpoint):
    head = {f"lm_head.{kind}": t for kind, t in fp8(torch.randn(models.VOCAB, 64)).items()}
    model = read_third_party(opened(checkpoint(labels(DYNAMIC, ignore=[]), fp8, head)))
    assert model.plan.head.input == input_format(model, "q")


def test_overlapping_targets_are_taken_where_the_loaders_agree(checkpoint):
    weights_only = group("FP8_DYNAMIC", ["re:.*mlp.*"], input_activations=None)
    stated = labels(weights_only, group("FP8_DYNAMIC", ["re:model.*"]))
    model = read_third_party(opened(checkpoint(stated, fp8)))
    assert input_format(model, "up") is None
    assert input_format(model, "q").per == "token"


@pytest.mark.parametrize(
    ("stated", "encode", "weight_scale", "input_scale"),
    [
        (labels(group("NVFP4")), nvfp4, "weight_global_scale", "input_global_scale"),
        ({"quant_algo": "NVFP4"}, modelopts_nvfp4, "weight_scale_2", "input_scale"),
    ],
)
def test_fused_nvfp4_runs_under_the_largest_numbers(
    stated, encode, weight_scale, input_scale, checkpoint
):
    folder = checkpoint(stated, encode)
    tensors = load_file(folder / "model.safetensors")
    largest = {}
    for kind in (weight_scale, input_scale):
        names = [f"{BLOCK}self_attn.{role}_proj.{kind}" for role in "qkv"]
        for name in names:
            largest[name] = torch.stack([tensors[fused] for fused in names]).amax(0)

    model = read_third_party(opened(folder))
    got = {role: model.source.block(1)[f"{role}.weight"] for role in "qkv"}
    as_stored = opened(folder).block(1)
    unchanged = [role for role in "qkv" if torch.equal(got[role], as_stored[f"{role}.weight"])]
    assert len(unchanged) == 1

    want = opened(checkpoint(stated, encode, largest)).block(1)
    want_scale = largest[f"{BLOCK}self_attn.q_proj.{input_scale}"]
    if "global" in input_scale:
        want_scale = 1 / want_scale
    for role in "qkv":
        assert torch.equal(got[role], want[f"{role}.weight"])
        assert model.scales[1][f"{role}.input_scale"] == want_scale


def test_an_experts_up_runs_under_its_gates_global_scale(checkpoint):
    stated = labels(group("NVFP4"), ignore=["lm_head", "re:.*gate$"])
    folder = checkpoint(stated, nvfp4, family="qwen3_moe")
    source = opened(folder)
    tensors = load_file(folder / "model.safetensors")
    gate = f"{BLOCK}mlp.experts.2.gate_proj.weight"
    up = f"{BLOCK}mlp.experts.2.up_proj.weight"
    ratio = tensors[f"{up}_global_scale"] / tensors[f"{gate}_global_scale"]
    assert ratio != 1
    torch.testing.assert_close(read_third_party(source).source.read(up), source.read(up) * ratio)


def test_fused_fp8_is_rounded_again_to_the_largest_scale(checkpoint):
    folder = checkpoint(labels(group("FP8")), static_fp8)
    source = opened(folder)
    tensors = load_file(folder / "model.safetensors")
    model = read_third_party(source)
    modules = {role: f"{BLOCK}mlp.{role}_proj" for role in ("gate", "up")}
    scale = max(tensors[f"{module}.weight_scale"] for module in modules.values())
    inputs = max(tensors[f"{module}.input_scale"] for module in modules.values())
    for role, module in modules.items():
        codes = (source.read(f"{module}.weight") / scale).to(torch.float8_e4m3fn)
        assert torch.equal(model.source.read(f"{module}.weight"), codes.float() * scale)
        assert model.scales[1][f"{role}.input_scale"] == inputs


def test_mistrals_name_for_the_input_scale_is_read(checkpoint):
    def encode(weight):
        codes, scale = fp8(weight, per_row=False).values()
        return {"weight": codes, "weight_scale_inv": scale[0], "activation_scale": ONE[0] / 4}

    folder = checkpoint({"quant_method": "fp8", "activation_scheme": "static"}, encode)
    model = read_third_party(opened(folder))
    assert input_format(model, "down").per == "static"
    assert model.scales[1]["down.input_scale"] == 0.25


@pytest.mark.parametrize(
    "stated",
    [labels(group("MXFP8")), {"quant_method": "modelopt", "quant_algo": "MXFP8"}],
)
def test_mxfp8_has_powers_of_two_for_its_weights_and_inputs(stated, checkpoint, tiny):
    model = read_third_party(opened(checkpoint(stated, mxfp8)))
    codes, powers = mxfp8(load_file(tiny() / "model.safetensors")[f"{UP}.weight"]).values()
    want = codes.float() * 2 ** (powers.float() - 127).repeat_interleave(32, 1)
    assert torch.equal(model.source.read(f"{UP}.weight"), want)
    inputs = InputFormat("fp8", "group", group_size=32, scale="power_of_two")
    assert input_format(model, "up") == inputs


def test_stacked_experts_in_fp8_have_their_inputs_rounded(tiny, tmp_path):
    def publish(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            experts, rows, columns = tensors[name].shape
            tensors[name] = (tensors[name] * 100).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full((experts, rows // 32, columns // 32), 0.01)

    models.random_model("mixtral").save_pretrained(tmp_path, save_original_format=False)
    models.edit_tensors(tmp_path, publish)
    stated = {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0"}
    models.edit_config(tmp_path, quantization_config=stated | {"ignored_layers": ["self_attn"]})
    inputs = InputFormat("fp8", "group", group_size=32, scale="power_of_two")
    assert input_format(read_third_party(opened(tmp_path)), "expert*_up") == inputs


def test_a_cache_may_have_a_scale_for_each_head_and_float_weights(checkpoint):
    scales = torch.tensor([0.5, 2.0]).view(2, 1, 1)
    stated = labels(kv_cache_scheme=CACHE | {"strategy": "attn_head"})
    folder = checkpoint(
        stated, lambda weight: {"weight": weight}, {f"{BLOCK}self_attn.k_scale": scales}
    )
    model = read_third_party(opened(folder))
    assert model.plan.kv_cache == "fp8"
    assert torch.equal(model.scales[1]["k_scale"], scales)


def test_smoothing_counts_on_a_layer_that_stays_in_float(checkpoint, tiny):
    weight = load_file(tiny() / "model.safetensors")[f"{UP}.weight"]
    vector = torch.linspace(0.5, 2, 64)
    stated = {"quant_algo": "FP8", "exclude_modules": ["*up_proj", "*gate_proj", "*self_attn*"]}
    folder = checkpoint(stated, static_fp8, {f"{UP}.pre_quant_scale": vector}, layers="down_proj")
    assert torch.equal(
        read_third_party(opened(folder)).source.read(f"{UP}.weight"), weight * vector
    )


def logits_of(model, float_folder, tokens):
    """Run transformers' float model with a third-party checkpoint's weights and input formats."""

    def round_inputs(inputs, scale, _, args):
        return round_input(args[0], inputs, scale)

    reference = models.load(float_folder)
    reference.load_state_dict({name: model.source.read(name) for name in model.source.checkpoint})
    for index, linear in model.source.arch.linears():
        inputs = model.plan.layer(index, linear).input
        if inputs:
            hook = partial(round_inputs, inputs, model.scales[index][f"{linear.role}.input_scale"])
            module = reference.model.layers[index].get_submodule(linear.module)
            module.register_forward_pre_hook(hook)
    return reference(tokens).logits


def weights_in_nvfp4(weight):
    return {kind: tensor for kind, tensor in nvfp4(weight).items() if "input" not in kind}


@pytest.mark.slow
@pytest.mark.needs("vllm")
def test_vllm_runs_fused_layers_with_unequal_scales_as_we_say(checkpoint, tiny, tmp_path):
    sizes = {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 1}
    tokens = models.some_tokens(20)
    cases = [
        ("FP8", "float-quantized", static_fp8),
        ("NVFP4A16", "nvfp4-pack-quantized", weights_in_nvfp4),
    ]
    with running_vllm(tmp_path) as vllm:
        for preset, storage, encode in cases:
            folder = checkpoint(labels(group(preset), format=storage), encode, **sizes)
            want = vllm(folder, tokens)["logits"]
            model = read_third_party(opened(folder))
            unfused = replace(model, source=opened(folder))
            fused_logits = logits_of(model, tiny("llama", **sizes), tokens)
            unfused_logits = logits_of(unfused, tiny("llama", **sizes), tokens)
            assert relative_error(fused_logits[:, :-1], want) < 1e-3, preset
            assert relative_error(unfused_logits[:, :-1], want) > 1e-2, preset
