"""The files of the meta and meta-chunks targets, and what the targets refuse."""

import json
import subprocess

import models
import pytest
import torch
from helpers import distquant, refusal, stored_result
from hypothesis import given
from hypothesis import strategies as st
from llama_models.sku_list import resolve_model

from distquant.base.files import write_json
from distquant.config import LayoutOptions
from distquant.model.formats.hub import locate
from distquant.model.formats.meta import params as meta_params
from distquant.model.formats.meta.params import ffn_params, intermediate_size
from distquant.model.opening import open_source
from distquant.writers import writer_for
from distquant.writers.request import plan_conversion

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def export(model, run, target, *flags):
    distquant("quantize", model, "--out", run, "--export", target, *flags)
    (folder,) = (run / "exports").iterdir()
    return folder


def test_files_params_and_checklist(tiny, tmp_path):
    folder = export(tiny(dtype=torch.bfloat16), tmp_path, "meta", "--shards", 4)
    shards = [f"consolidated.0{rank}.pth" for rank in range(4)]
    assert sorted(path.name for path in folder.glob("*.pth")) == shards
    assert {tensor.dtype for tensor in torch.load(folder / shards[3]).values()} == {torch.bfloat16}
    assert json.loads((folder / "params.json").read_text()) == {
        "dim": 64,
        "n_layers": 3,
        "n_heads": 8,
        "n_kv_heads": 4,
        "vocab_size": 320,
        "multiple_of": 1,
        "ffn_dim_multiplier": 160.5 / 170,
        "norm_eps": 1e-6,
        "rope_theta": 10000.0,
    }
    checked = subprocess.check_output(["md5sum", "-c", "checklist.chk"], cwd=folder, text=True)
    assert checked.splitlines() == [f"{name}: OK" for name in (*shards, "params.json")]


@pytest.mark.parametrize(
    ("width", "ffn", "multiple_of", "multiplier"),
    [
        (4096, 11008, 256, None),
        (5120, 13824, 256, None),
        (4096, 14336, 1024, 1.3),
        (8192, 28672, 4096, 1.3),
        (16384, 53248, 4096, 1.2),
    ],
)
def test_metas_own_sizes_get_metas_own_params(width, ffn, multiple_of, multiplier):
    params = ffn_params(width, ffn)
    assert (params["multiple_of"], params.get("ffn_dim_multiplier")) == (multiple_of, multiplier)


@given(st.integers(8, 20000), st.integers(1, 100000))
def test_any_feed_forward_width_can_be_said(width, ffn):
    params = json.loads(json.dumps(ffn_params(width, ffn)))
    assert intermediate_size(width, params["multiple_of"], params.get("ffn_dim_multiplier")) == ffn


@pytest.mark.parametrize(
    ("size", "names"), [(2, ["0-1", "2-3", "4-4"]), (5, ["0-4"]), (9, ["0-4"])]
)
def test_chunks_equal_the_single_shard(size, names, tiny, tmp_path):
    model = tiny(num_hidden_layers=5)
    whole = torch.load(export(model, tmp_path / "a", "meta") / "consolidated.00.pth")
    folder = export(model, tmp_path / "b", "meta-chunks", "--chunk-size", size)
    file_names = sorted(path.name for path in folder.glob("*.pth"))
    assert file_names == [f"layers_{name}.pth" for name in names]
    for name in names:
        first, last = map(int, name.split("-"))
        prefixes = [f"layers.{layer}." for layer in range(first, last + 1)]
        if first == 0:
            prefixes += ["tok_embeddings.", "norm.", "output."]
        expected = {key: tensor for key, tensor in whole.items() if key.startswith(tuple(prefixes))}
        chunk = torch.load(folder / f"layers_{name}.pth")
        torch.testing.assert_close(chunk, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("request_", "layout"),
    [
        ("meta", {"shards": 4, "meta_layout": "llama2"}),
        ("meta:fp8-dynamic", {"shards": 4}),
        ("meta-chunks", {"chunk_size": 2}),
    ],
)
def test_reading_back_gives_the_result(request_, layout, tiny, data, tmp_path):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in layout.items()]
    folder = export(tiny(), tmp_path, request_, "--smooth", "all", *data, *flags)
    result = stored_result(tmp_path)
    target, _, _ = request_.partition(":")
    writer = writer_for(target)
    outer = ("embedding.weight", "head.weight", "final_norm.weight")
    expected = {block: result.block(block).floats() for block in range(3)}
    expected[None] = {name: result.source.outer(name) for name in outer}
    read = writer.read_back(folder, result.shapes(), LayoutOptions(**layout))
    for block, tensors in expected.items():
        torch.testing.assert_close(dict(read(block)), tensors, rtol=0, atol=0)

    listed = {(entry.file, entry.name): entry.shape for entry in writer.contents(folder)}
    stored_shapes = {}
    for path in folder.glob("*.pt*"):
        for name, tensor in torch.load(path).items():
            stored_shapes[path.name, name] = tensor.shape
    assert listed == stored_shapes


def test_fp8_is_in_the_inner_feed_forwards(tiny, tmp_path):
    shard = torch.load(export(tiny(), tmp_path, "meta:fp8-dynamic") / "consolidated.00.pth")
    assert stored_result(tmp_path).plan.feed_forward.input.ceiling == 1200
    codes = {name for name, tensor in shard.items() if tensor.dtype == torch.float8_e4m3fn}
    assert codes == {f"layers.1.feed_forward.w{n}.weight" for n in (1, 2, 3)}


@pytest.mark.parametrize(
    ("name", "settings", "flags", "message"),
    [
        ("llama-biased-tied", {}, "meta", "no biases"),
        ("qwen2", {}, "meta-chunks", "no biases"),
        ("mistral", {}, "meta", "no sliding window"),
        ("llama", {"head_dim": 16}, "meta", "no head size"),
        ("llama", {"hidden_act": "gelu"}, "meta", "no `gelu` activation"),
        ("llama", {"num_hidden_layers": 2}, "meta:fp8-dynamic", "no others"),
        ("llama", {"rope_theta": 5e5}, "meta --meta-layout llama2", "this model's is 500000"),
        ("llama", {}, "meta:fp8-dynamic --meta-layout llama2", "no FP8"),
        ("llama", {}, "meta --shards 3", "Use one of 1, 2, 4, 8."),
        ("llama", {"vocab_size": 321}, "meta --shards 2", "vocabulary (321). Use one of 1."),
        ("llama", {}, "meta:fp8", "no `fp8`. Use one of fp8-dynamic"),
        ("llama", {}, "meta:int8", "meta:float"),
        ("llama", {}, "meta-chunks:fp8", "meta-chunks:float"),
        ("llama", {}, "meta --kv-cache fp8", "Leave out --kv-cache"),
        ("llama", {}, "meta:fp8-dynamic --keep-float 1.mlp.down_proj", "use hf:fp8-dynamic"),
        ("llama", {}, "meta:fp8-dynamic --keep-float auto:1", "use hf:fp8-dynamic"),
    ],
)
def test_refusals(name, settings, flags, message, tiny, tmp_path):
    model = tiny(name, **settings)
    assert message in refusal("quantize", model, "--out", tmp_path, "--export", *flags.split())


@pytest.mark.parametrize("name", [name for name in models.CONFIGS if name != "llama"])
def test_only_plain_llamas_are_written(name, tiny, tmp_path):
    for target in ("meta", "meta-chunks"):
        message = refusal("convert", tiny(name), "--to", target, "--out", tmp_path / target)
        assert "Meta's format has no" in message and "Export it as hf" in message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("rope", "layout", "message"),
    [
        ({"rope_type": "linear", "factor": 2.0}, "auto", "rope_type linear"),
        (LLAMA3_ROPE | {"factor": 16.0}, "auto", "factor 16.0, only 8.0"),
        (LLAMA3_ROPE, "llama2", "no rope scaling"),
    ],
)
def test_other_rope_scalings_are_refused(rope, layout, message, tmp_path):
    model = models.save_model(
        "llama", tmp_path / "model", rope_scaling=dict(rope), max_position_embeddings=16384
    )
    flags = ("--export", "meta", "--meta-layout", layout)
    assert message in refusal("quantize", model, "--out", tmp_path / "run", *flags)


@pytest.mark.parametrize("factor", [8.0, 32.0])
def test_llama_3_2s_factor_is_written_as_meta_does(factor, tmp_path, monkeypatch):
    # Treat the tiny model's width and depth as those of a Llama 3.2.
    monkeypatch.setitem(meta_params._ROPE_FACTORS, (64, 3), 32.0)
    rope = LLAMA3_ROPE | {"factor": factor}
    model = models.save_model(
        "llama", tmp_path / "model", rope_scaling=rope, max_position_embeddings=16384
    )
    output = distquant("convert", model, "--to", "meta", "--out", tmp_path / "meta")
    assert ("a factor of 32" in output.out) == (factor == 32)
    assert "Warning" not in output.err
    assert json.loads((tmp_path / "meta/params.json").read_text())["use_scaled_rope"] is True
    distquant("convert", tmp_path / "meta", "--to", "hf", "--out", tmp_path / "hf")
    assert models.load(tmp_path / "hf").config.rope_parameters["factor"] == factor


@pytest.mark.parametrize("name", ["Llama3.2-1B", "Llama3.2-3B"])
def test_llama_3_2_gets_the_params_that_meta_ships(name, tmp_path):
    shipped = resolve_model(name).arch_args
    config = meta_params.make_config(meta_params.with_defaults(shipped), 128256, 8192)
    assert config["rope_scaling"]["factor"] == 32
    write_json(tmp_path / "config.json", config)
    source = open_source(locate(str(tmp_path)), weights=False)
    plan_conversion("meta", LayoutOptions(), source)
    assert meta_params.make_params(source.arch, source.config, 8, llama2=False) == shipped
