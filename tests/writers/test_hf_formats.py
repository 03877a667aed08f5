"""Zero points, 2 to 6 bits, W4A8, MXFP8 and a quantized head, in transformers and in our readers.

tests/writers/test_hf_vllm.py gives the same formats to vLLM.
"""

import json

import models
import pytest
import torch
from compressed_tensors.compressors import pack_to_int32
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from helpers import (
    distquant,
    refusal,
    relative_error,
    simulated_logits,
    small_groups,
    stored_result,
)
from safetensors.torch import load_file

import distquant as api
from distquant import InputFormat, WeightFormat
from distquant.base.files import folder_bytes, read_json
from distquant.model.formats.packing import pack_zero_points, unpack_zero_points
from distquant.quant import head as head_rounding
from distquant.quant.formats import MXFP8
from distquant.quant.plan import RECIPES
from distquant.quant.rounding import round_weight
from distquant.store import result as results
from distquant.store.run import read_run

WIDE_EXPERTS = models.TILED | {"hidden_size": 256, "num_hidden_layers": 2}
SCORED = ("--samples", 2, "--seq-len", 32)


def export(model, run, options, *flags):
    """Quantize by `options`, which start with the recipe. Return the export and the output."""
    recipe_flags = ("--recipe", *options.split(), *small_groups(options))
    output = distquant("quantize", model, "--out", run, *recipe_flags, *flags)
    (folder,) = (run / "exports").iterdir()
    return folder, output


def check_in_transformers(model, run, folder):
    """Assert that transformers gives the logits that `eval` simulates, and the export verifies."""
    tokens = models.some_tokens(6 * 24).view(6, 24)
    simulated = simulated_logits(stored_result(run), tokens)
    loaded = models.load_in_float32(folder)(tokens).logits
    # A code that flips on a tie disturbs one sequence, but a fault in the files disturbs all.
    assert min(map(relative_error, loaded, simulated)) < 2e-5
    assert relative_error(simulated, models.load(model)(tokens).logits) > 1e-3
    distquant("verify", folder)


def check_as_another_tools_folder(model, run, folder, text_file):
    """Assert that `eval --reference`, which goes by the labels alone, gives the run's own score."""
    text = ("--data", text_file, *SCORED, "--json")
    from_the_run = json.loads(distquant("eval", run, *text).out)
    report = json.loads(distquant("eval", folder, "--reference", model, *text).out)
    (from_labels,) = report["folders"]
    assert from_labels["kl"] == pytest.approx(from_the_run["kl"], rel=0.02)


@pytest.mark.parametrize("rounding", ["nearest", "gptq", "best"])
@pytest.mark.parametrize("options", ["w2", "w3", "w5", "w6", "w4 --asymmetric", "w4a8", "mxfp8"])
def test_transformers_runs_each_format_with_each_rounding(options, rounding, tiny, data, tmp_path):
    model = tiny(**models.TILED, num_hidden_layers=2)
    folder, output = export(model, tmp_path, options, *data, "--rounding", rounding)
    assert "vllm serve" in output.out and "from_pretrained" in output.out
    check_in_transformers(model, tmp_path, folder)

    scales = stored_result(tmp_path).block(0).weights["down"].scale
    may_be_negative = rounding == "best" and options in ("w5", "w6")
    assert bool((scales < 0).any()) == may_be_negative


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("phi3", "w3 --layers 1.mlp=w6 --layers 2.*.o_proj=w8 --asymmetric --head w5"),
        ("llama", "w4a8 --layers self_attn=w5 --layers 1.mlp=mxfp8 --head fp8 --rounding best"),
    ],
)
def test_mixes_load_and_are_scored_by_their_labels(name, options, tiny, data, text_file, tmp_path):
    model = tiny(name, **models.TILED)
    folder, _ = export(model, tmp_path, options, *data)
    check_in_transformers(model, tmp_path, folder)
    check_as_another_tools_folder(model, tmp_path, folder, text_file)


def test_each_bit_more_lowers_the_error_and_the_search_lowers_it_further(tiny, data, tmp_path):
    model = tiny()
    tokens = models.some_tokens()
    exact = models.load(model)(tokens).logits

    def error(options):
        run = tmp_path / options.replace(" ", "")
        export(model, run, options, *data, "--rounding", "nearest")
        return relative_error(simulated_logits(stored_result(run), tokens), exact)

    errors = {options: error(options) for options in ("w4", "w5", "w6")}
    assert errors["w6"] < 0.65 * errors["w5"] and errors["w5"] < 0.65 * errors["w4"]
    assert errors["w5"] < error("w5 --scales max")
    assert errors["w6"] < error("w6 --scales max")


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize(("rows", "groups"), [(64, 3), (50, 1)])
def test_zero_points_pack_as_in_compressed_tensors(bits, rows, groups):
    lowest = -(2 ** (bits - 1))
    zero_points = (torch.arange(rows * groups) % 2**bits + lowest).view(rows, groups).float()
    packed = pack_zero_points(zero_points, bits)
    assert torch.equal(packed, pack_to_int32(zero_points.to(torch.int8), bits, packed_dim=0))
    assert torch.equal(unpack_zero_points(packed, bits, rows), zero_points)


def test_mxfp8_values_equal_compressed_tensors():
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(64, 128, generator=generator) * torch.logspace(-6, 3, 64)[:, None]
    arguments = preset_name_to_scheme("MXFP8", ["Linear"]).weights
    groups = weight.unflatten(1, (-1, 32))
    scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
    expected = fake_quantize(weight, scale, zero_point, arguments)
    assert torch.equal(round_weight(weight, MXFP8.weight), expected)


def test_a_budget_mixes_narrow_recipes_and_counts_the_head(tiny, data, tmp_path):
    model = tiny(num_key_value_heads=4)
    options = "w3 --asymmetric --head nvfp4 --rounding nearest"
    smallest, _ = export(model, tmp_path / "smallest", options, *data)
    max_size = folder_bytes(smallest) + 16_000
    budget = ("--promote-to", "w6", "--max-size", max_size)
    folder, _ = export(model, tmp_path / "run", options, *data, *budget)

    assert folder.name == "hf-w3+w6-asymmetric"
    assert max_size - 10_000 < folder_bytes(folder) <= max_size
    groups = read_json(folder / "config.json")["quantization_config"]["config_groups"].values()
    weights = [(group["weights"]["num_bits"], group["weights"]["symmetric"]) for group in groups]
    assert weights == [(3, False), (6, False), (4, True)]
    distquant("verify", folder)


def test_zero_points_name_the_export_only_where_it_has_them(tiny, tmp_path):
    targets = ("--export", "hf:w8", "--export", "hf:fp8-dynamic")
    distquant("quantize", tiny(), "--out", tmp_path, *targets, "--asymmetric")
    names = {folder.name for folder in (tmp_path / "exports").iterdir()}
    assert names == {"hf-w8-asymmetric", "hf-fp8-dynamic"}
    assert "--asymmetric" in (tmp_path / "exports/hf-w8-asymmetric/README.md").read_text()


@pytest.mark.parametrize("options", ["w5", "w4 --asymmetric", "w4a8", "mxfp8"])
def test_transformers_gets_a_command_only_for_experts_that_it_loads(
    options, tiny, data, text_file, tmp_path
):
    model = tiny("mixtral", **WIDE_EXPERTS)
    folder, output = export(model, tmp_path, options, *data, "--rounding", "nearest")
    tokens = models.some_tokens()
    try:
        loaded = models.load_in_float32(folder)(tokens).logits
    except RuntimeError:
        assert "from_pretrained" not in output.out
    else:
        assert "from_pretrained" in output.out
        simulated = simulated_logits(stored_result(tmp_path), tokens)
        error = relative_error(simulated, models.load(model)(tokens).logits)
        # It decodes experts in float16, and leaves their inputs unquantized.
        assert relative_error(loaded, simulated) < 0.5 * error
    distquant("verify", folder)
    check_as_another_tools_folder(model, tmp_path, folder, text_file)


@pytest.mark.parametrize(
    ("name", "sizes", "options", "remedy"),
    [
        ("llama", {}, "w5 --group-size 16", "Use --group-size 32, 64 or 128"),
        ("llama", {}, "w4a8", "needs a multiple of 128 inputs"),
        ("llama", models.TILED, "w4a8 --group-size 32", "--group-size has no effect"),
        ("llama", models.TILED, "w4a8 --asymmetric", "--asymmetric has no effect"),
        ("llama", {"num_key_value_heads": 1}, "w3 --group-size 32", "--keep-float self_attn.k_"),
        ("falcon-7b", {}, "w6 --group-size 32", "Use --recipe int8"),
        ("bloom", {}, "mxfp8", "Use --recipe fp8-dynamic or int8"),
        ("mixtral", models.TILED, "w4a8", "--layers experts=w4"),
        ("mixtral", models.TILED, "w8 --asymmetric", "Leave out --asymmetric"),
        ("mixtral", models.TILED, "w3 --promote-to w8 --max-size 1GB", "Use w6 in place of w8"),
        ("llama", models.TILED, "w4 --asymmetric --export modelopt", "in hf and mediapipe"),
        ("opt", {}, "w8 --head w8", "Use --head float"),
        ("llama", models.TILED, "w8 --head fp8-block", "Use --head fp8-dynamic"),
        ("llama", {"vocab_size": 330}, "w8 --head w3", "a symmetric recipe"),
        ("llama", {}, "w8 --head w4a8", "Use --head w8"),
        ("llama", {}, "w8 --head int8-npu", "has no `int8-npu`"),
        ("llama", {}, "float --head w8", "Name a --recipe"),
        ("llama", {}, "fp8 --head w8 --export modelopt", "or export to hf"),
    ],
)
def test_what_no_server_runs_is_refused(name, sizes, options, remedy, tiny, data, tmp_path):
    command = ("quantize", tiny(name, **sizes), "--out", tmp_path / "run", *data)
    assert remedy in refusal(*command, "--recipe", *options.split())
    assert not (tmp_path / "run").exists()


def test_a_sweep_with_no_target_scores_what_no_server_runs(tiny, tmp_path):
    job = {"model": tiny("opt"), "data": models.TEXTS, "samples": 12, "seq_len": 64}
    job.update(recipe="w4", rounding="nearest", group_size=16, eval={"data": models.TEXTS[100:]})
    grid = {"asymmetric": [False, True], "head": [None, "w3"]}
    rows = api.sweep(job | {"grid": grid}, out=tmp_path)
    plain, with_head, asymmetric, _ = [row["kl"] for row in rows]
    assert asymmetric < plain < with_head


def test_a_programs_own_w4a8_is_not_taken_for_the_built_in_one(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(RECIPES, "w4a8", RECIPES["w4a8"])  # This restores it afterwards.
    weights = WeightFormat("int4", "group", 32)
    api.register_recipe("w4a8", weights=weights, inputs=InputFormat("fp8", "token"))
    job = {"model": tiny(), "data": models.TEXTS, "recipe": "w4a8"}
    (row,) = api.sweep(job | {"eval": {"data": models.TEXTS, "samples": 2}}, out=tmp_path)
    assert (row["recipe"], row["rounding"], row["smooth"]) == ("w4a8", "nearest", "none")

    monkeypatch.undo()
    assert "--plugin" in refusal("export", tmp_path, "--trial", row["trial"])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama-biased-tied", "w8 --head w4"),
        ("gemma3", "fp8-dynamic --head int8-static"),
        ("gptj", "w8 --head w6 --rounding gptq"),
        ("llama", "fp8 --head fp8 --rounding best"),
        ("gpt_neox", "w8 --head mxfp8"),
    ],
)
def test_transformers_runs_a_quantized_head(
    name, options, tiny, data, text_file, tmp_path, monkeypatch
):
    # A real head is rounded, stored and read in several chunks of rows.
    monkeypatch.setattr(head_rounding, "_CHUNK_VALUES", 5000)
    monkeypatch.setattr(results, "CHUNK_VALUES", 7000)
    model = tiny(name)
    folder, output = export(model, tmp_path, options, *data)
    assert "from_pretrained" in output.out and "trtllm-serve" not in output.out
    assert read_json(folder / "config.json")["tie_word_embeddings"] is False
    assert not (folder / "hf_quant_config.json").exists()
    check_in_transformers(model, tmp_path, folder)
    check_as_another_tools_folder(model, tmp_path, folder, text_file)


def test_the_heads_rounding_follows_the_option_and_its_bits(tiny, data, tmp_path):
    def plan_of(options):
        run = tmp_path / options.replace(" ", "")
        export(tiny(), run, f"w8 --smooth none --head {options}", *data)
        (result,) = read_run(run).results.values()
        return result.plan

    assert not plan_of("w8").needs_statistics
    assert not plan_of("w4 --rounding nearest").needs_statistics
    assert plan_of("w8 --rounding gptq").head_recipe.feedback
    few_bits = plan_of("w4")
    assert few_bits.head_recipe.feedback and few_bits.rounding == "nearest"


def test_a_tied_head_is_sized_described_and_kept_for_later_exports(tiny, tmp_path):
    model = tiny("llama-biased-tied")
    folder, output = export(model, tmp_path, "w8 --head w8")
    assert "larger than with a float head" in output.out
    assert "In float: the embedding." in output.out
    tensor_bytes = sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())
    result = stored_result(tmp_path)
    assert results.tensor_bytes(result.source, result.plan) == pytest.approx(tensor_bytes, rel=0.01)

    card = (folder / "README.md").read_text()
    assert "with the head in W8A16" in card and "--head w8" in card
    assert "no longer tied" in card and "the embedding, norms" in card

    distquant("export", tmp_path, "--to", "hf:fp8-dynamic")
    assert "lm_head.weight_packed" in load_file(
        tmp_path / "exports/hf-fp8-dynamic/model.safetensors"
    )
    distquant("export", tmp_path, "--head", "float", "--overwrite")
    assert read_json(folder / "config.json")["tie_word_embeddings"] is True
