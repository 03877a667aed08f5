"""GPTQ's and AWQ's own layouts: decoding them, their labels, and quantizing from them.

The checkpoints are packed here, a code at a time. tests/evaluation/test_gptq_and_awq.py has folders
that real tools wrote.
"""

import json
import shutil

import models
import pytest
import torch
from helpers import distquant, refusal
from safetensors.torch import load_file

from distquant.errors import UserError
from distquant.model.deferred import Deferred, materialize
from distquant.model.formats.checkpoint import with_copying_reads
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.quant.third_party import read_third_party

UP = "model.layers.0.mlp.up_proj"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
REORDERED = GPTQ | {"sym": False, "desc_act": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": True}


def pack(unsigned, bits):
    """Pack each row of codes into int32 words, as one stream of bits."""
    rows = []
    for row in unsigned.tolist():
        stream = sum(code << (place * bits) for place, code in enumerate(row))
        words = -(-len(row) * bits // 32)
        rows.append([(stream >> (32 * word)) & 0xFFFFFFFF for word in range(words)])
    return torch.tensor(rows).to(torch.int32)


def pack_awq(unsigned):
    return pack(unsigned.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)


def random_layer(rows, columns, labels):
    """Return a random layer's tensors as `labels` describe them, and the weight that they mean."""
    bits = labels["bits"]
    size = labels["group_size"] if labels["group_size"] > 0 else columns
    g_idx = torch.arange(columns) // size
    if labels.get("desc_act"):
        g_idx = g_idx[torch.randperm(columns)]
    codes = torch.randint(2**bits, (columns, rows))
    scales = ((0.5 + torch.rand(int(g_idx.max()) + 1, rows)) / 2**bits / 4).half()
    zeros = torch.randint(1, 2**bits, scales.shape)
    if labels.get("sym"):
        zeros.fill_(2 ** (bits - 1))
    weight = ((codes - zeros[g_idx]) * scales[g_idx].float()).T

    if labels["quant_method"] == "awq":
        return {"qweight": pack_awq(codes), "qzeros": pack_awq(zeros), "scales": scales}, weight
    stored_zeros = zeros if labels.get("checkpoint_format") == "gptq_v2" else zeros - 1
    qweight = pack(codes.T, bits).T.contiguous()
    tensors = {"qweight": qweight, "qzeros": pack(stored_zeros, bits), "scales": scales}
    return tensors | {"g_idx": g_idx.int()}, weight


@pytest.fixture
def checkpoint(tiny, tmp_path):
    """Return a function that writes a tiny packed model, and gives its folder and its weights.

    Its tensors are as `packed` describes them, and its labels are those with the changes in
    `stated`. `more` adds or replaces tensors, and removes those that it maps to None.
    """

    def write(packed, stated=None, more=None, family="llama", layers="_proj"):
        weights = {}

        def change(tensors):
            for name in [name for name in tensors if name.endswith(f"{layers}.weight")]:
                parts, weights[name] = random_layer(*tensors.pop(name).shape, packed)
                tensors.update({name.replace("weight", kind): t for kind, t in parts.items()})
            tensors.update(more or {})
            return {name: tensor for name, tensor in tensors.items() if tensor is not None}

        folder = shutil.copytree(tiny(family, num_hidden_layers=1), tmp_path / "theirs")
        models.edit_tensors(folder, change)
        models.edit_config(folder, quantization_config=packed | (stated or {}))
        return folder, weights

    return write


def opened(folder):
    return open_source(locate(str(folder)), to_quantize=False)


@pytest.mark.parametrize(
    "labels",
    [
        *(REORDERED | {"bits": bits} for bits in (2, 3, 4, 8)),
        REORDERED | {"checkpoint_format": "gptq_v2", "bits": 3},
        GPTQ | {"group_size": -1},
        GPTQ | {"group_size": 128},  # A row is then shorter than a group, or ends in a short one.
        AWQ,
    ],
)
def test_any_rows_decode_to_their_weights(labels, checkpoint):
    folder, weights = checkpoint(labels)
    source = read_third_party(opened(folder)).source
    for name, weight in weights.items():
        copied = with_copying_reads(source.checkpoint[name])
        for rows in (slice(None), slice(3, 13), slice(None, None, 7)):
            assert torch.equal(source.read(name, rows), weight[rows])
            assert torch.equal(copied.read(rows), weight[rows])


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_a_zero_point_of_0_survives_being_stored_less_one(bits, checkpoint):
    """GPTQModel subtracts the ones from whole words, or from each code if it has 3 bits."""
    zeros = torch.randint(2, (2, 160))
    qzeros = pack(zeros, bits) - pack(torch.ones_like(zeros), bits)
    if bits == 3:
        qzeros = pack((zeros - 1) % 8, bits)
    more = {
        f"{UP}.qweight": torch.zeros(2 * bits, 160, dtype=torch.int32),
        f"{UP}.qzeros": qzeros,
        f"{UP}.scales": torch.ones(2, 160),
    }
    folder, _ = checkpoint(GPTQ | {"bits": bits, "sym": False}, more=more)
    want = -zeros.T.repeat_interleave(32, 1).float()
    assert torch.equal(opened(folder).read(f"{UP}.weight"), want)


@pytest.mark.parametrize("labels", [REORDERED, AWQ | {"modules_to_not_convert": ["gate"]}])
def test_experts_stay_in_their_codes_until_they_are_used(labels, checkpoint):
    folder, weights = checkpoint(labels, family="qwen3_moe")
    stack = read_third_party(opened(folder)).source.block(0)["expert*_gate.weight"]
    names = [f"model.layers.0.mlp.experts.{expert}.gate_proj.weight" for expert in (1, 2)]
    assert isinstance(stack, Deferred)
    assert torch.equal(materialize(stack[1:3]), torch.stack([weights[name] for name in names]))


@pytest.mark.parametrize(
    ("packed", "file", "labels"),
    [
        (GPTQ, "quantize_config.json", {"bits": 4, "group_size": 32, "damp_percent": 0.01}),
        (AWQ, "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True}),
    ],
)
def test_an_early_releases_folder_is_read(packed, file, labels, checkpoint):
    more = {f"{UP}.bias": torch.zeros(160), f"{UP}.g_idx": None}
    folder, weights = checkpoint(packed, more=more)
    models.edit_config(folder, quantization_config=None)
    (folder / file).write_text(json.dumps(labels))
    model = read_third_party(opened(folder))
    assert model.formats == f"{packed['quant_method'].upper()} INT4 W4A16"
    assert torch.equal(model.source.read(f"{UP}.weight"), weights[f"{UP}.weight"])


@pytest.mark.parametrize(
    ("packed", "stated"),
    [
        (GPTQ, {}),
        (GPTQ, {"modules_in_block_to_quantize": [["mlp.up_proj"]]}),
        (GPTQ, {"bits": 8, "dynamic": {".*up_proj": {"bits": 4}, "-:.*": {}}}),
        (AWQ, {"modules_to_not_convert": ["self_attn", "gate_proj", "down"]}),
        (AUTO_ROUND, {"bits": 8, "extra_config": {".*mlp.*": {"bits": 16}, UP: {"bits": 4}}}),
    ],
)
def test_some_layers_may_stay_in_float(packed, stated, checkpoint):
    folder, weights = checkpoint(packed, stated, layers="up_proj")
    source = read_third_party(opened(folder)).source
    assert torch.equal(source.read(f"{UP}.weight"), weights[f"{UP}.weight"])


@pytest.mark.parametrize(
    ("packed", "stated", "words"),
    [
        (GPTQ, {"checkpoint_format": "marlin"}, "codes that are packed as `marlin`"),
        (GPTQ, {"is_marlin_format": True}, "packed as `marlin`"),
        (GPTQ, {"format": "bitblas"}, "packed as `bitblas`"),
        (GPTQ, {"pack_dtype": "int16"}, "packed in int16"),
        (GPTQ, {"dynamic": {".*up_proj": {"bits": 5}}}, "int5 codes"),
        (GPTQ, {"rotation": "hadamard"}, "the label `rotation`"),
        (GPTQ, {"group_size": 16}, "fit no layout that its config.json names"),
        (AWQ, {"version": "gemv"}, "packed as `awq:gemv`"),
        (AWQ, {"bits": 8}, "int8 codes"),
        (AUTO_ROUND, {"packing_format": "auto_round:fp8"}, "packed as `auto_round:fp8`"),
        (AUTO_ROUND, {"data_type": "mx_fp"}, "mx_fp codes"),
        (AUTO_ROUND, {"extra_config": {UP: {"data_type": "nv_fp"}}}, "nv_fp codes"),
        (AWQ, {"backend": "llm-awq"}, "packed as `awq:llm-awq`"),
    ],
)
def test_codes_that_cannot_be_decoded_are_refused(packed, stated, words, checkpoint):
    with pytest.raises(UserError, match=words):
        opened(checkpoint(packed, stated)[0])


@pytest.mark.parametrize(
    ("packed", "stated", "words"),
    [
        (GPTQ, {"next_years_label": 1}, "the label `next_years_label`"),
        (GPTQ, {"dynamic": {".*": {"next_years_label": 1}}}, "the label `next_years_label`"),
        (GPTQ, {"dynamic": {"+:*": {}}}, "no pattern"),
        (GPTQ, {"bits": 8}, "is in int4, and its labels say int8"),
        (GPTQ, {"dynamic": {".*up_proj": {"group_size": -1}}}, "groups of 32, and its labels say"),
        (GPTQ, {"dynamic": {"-:.*up_proj": {}}}, "up_proj is quantized, and its labels say in"),
        (GPTQ, {"modules_in_block_to_quantize": [["self_attn"]]}, "its labels say in float"),
        (GPTQ, {"checkpoint_format": "gptq_v2"}, "has zero points, and its labels say symmetric"),
        (REORDERED, {"desc_act": False}, "a g_idx that reorders its columns"),
        (AWQ, {"modules_to_not_convert": ["mlp"]}, "its labels say in float"),
        (AUTO_ROUND, {"act_bits": 8}, "inputs that AutoRound quantizes"),
        (AUTO_ROUND, {"static_kv_dtype": "fp8"}, "the label `static_kv_dtype`"),
    ],
)
def test_a_label_that_is_not_followed_is_named(packed, stated, words, checkpoint):
    source = opened(checkpoint(packed, stated)[0])
    with pytest.raises(UserError, match=words):
        read_third_party(source)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({f"{UP}.g_idx": None}, "lacks the g_idx"),
        ({f"{UP}.g_idx": torch.full((64,), 2, dtype=torch.int32)}, "outside the 2"),
        ({f"{UP}.g_idx": torch.full((64,), -1, dtype=torch.int32)}, "outside the 2"),
        ({f"{UP}.qzeros": None}, "it holds .*up_proj.qweight"),
        ({f"{UP}.scales": torch.ones(2, 80)}, "fit no layout"),
        ({f"{UP}.weight": torch.ones(160, 64)}, "it holds .*up_proj.q"),
        ({f"{UP}.bias": torch.ones(160)}, "holds .*up_proj.bias"),
        ({"model.layers.0.mlp.act.scales": torch.ones(160)}, "holds .*act.scales"),
        ({f"{UP}.input_scale": torch.ones(1)}, "input_scale, which its labels don't call for"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(more, words, checkpoint):
    with pytest.raises(UserError, match=words):
        read_third_party(opened(checkpoint(REORDERED, more=more)[0]))


def test_a_quantized_head_needs_its_label(checkpoint):
    folder, _ = checkpoint(GPTQ, layers="lm_head")
    with pytest.raises(UserError, match="lm_head is quantized, and its labels say in float"):
        read_third_party(opened(folder))


def test_a_float_model_is_not_scored_under_stale_labels(checkpoint):
    folder, _ = checkpoint(GPTQ, layers="no layer")
    with pytest.raises(UserError, match="q_proj is in float, and its labels say quantized"):
        read_third_party(opened(folder))


def test_a_listed_layer_must_be_quantized(checkpoint):
    folder, _ = checkpoint(GPTQ, {"modules_in_block_to_quantize": [["mlp"]]}, layers="up_proj")
    with pytest.raises(UserError, match="gate_proj is in float, and its labels say quantized"):
        read_third_party(opened(folder))


@pytest.mark.parametrize(
    ("labels", "is_kept"),
    [
        (GPTQ, True),
        (AWQ | {"sym": True}, True),
        (GPTQ | {"desc_act": True}, False),
        (GPTQ | {"sym": False}, False),
    ],
)
def test_w4_keeps_the_codes_that_need_only_scales(labels, is_kept, checkpoint, tmp_path):
    folder, weights = checkpoint(labels)
    flags = ("--recipe", "w4", "--group-size", 32, "--rounding", "nearest", "--smooth", "none")
    output = distquant("quantize", folder, "--out", tmp_path / "run", *flags)
    assert "is quantized already" in output.err
    assert ("Kept the source's codes" in output.out) == is_kept
    exported = opened(tmp_path / "run/exports/hf-w4")
    for name, weight in weights.items():
        assert torch.equal(exported.read(name), weight) == is_kept


def test_a_float_export_holds_the_decoded_weights_and_no_labels(checkpoint, tmp_path):
    folder, weights = checkpoint(REORDERED)
    (folder / "quantize_config.json").write_text(json.dumps(REORDERED))
    distquant("quantize", folder, "--out", tmp_path / "run", "--recipe", "float")
    export = tmp_path / "run/exports/hf-float"
    tensors = load_file(export / "model.safetensors")
    assert all(torch.equal(tensors[name], weight) for name, weight in weights.items())
    assert read_third_party(opened(export)).formats == "float"


def test_a_float_merge_may_keep_the_labels_of_any_packing(checkpoint, tmp_path):
    folder, _ = checkpoint(AWQ, {"version": "gemv"}, layers="no layer")
    distquant("quantize", folder, "--out", tmp_path / "run", "--recipe", "float")
    (folder / "model.safetensors").unlink()
    message = refusal("quantize", folder, "--out", tmp_path / "other", "--dry-run")
    assert "packed as `awq:gemv`" in message
