"""`distquant compat`, run as each script was, against the plain command that it prints."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import models
import numpy as np
import pytest
import torch
from helpers import digests, distquant, refusal
from hub_standin import named_repositories, point_at, serve

from distquant.base.files import read_json, write_json

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*deprecated")

# This is as Meta ships the file, with no derived keys and the vocabulary left to the tokenizer.
PARAMS = {
    "dim": 64,
    "multiple_of": 64,
    "n_heads": 8,
    "n_kv_heads": 2,
    "n_layers": 3,
    "norm_eps": 1e-6,
    "vocab_size": -1,
}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTORCH_AIE_PATH", raising=False)


def printed_command(output):
    """Return the arguments of the plain command that `compat` printed."""
    (line,) = [line for line in output.out.splitlines() if line.startswith("distquant ")]
    return shlex.split(line)[1:]


def run_elsewhere(command):
    """Run a plain command with a new --out, and return the folder of its export."""
    distquant(*command, "--out", "plain")
    return next(Path("plain").glob("exports/*"), Path("plain"))


def flag_value(command, flag):
    return command[command.index(flag) + 1]


def test_help_imports_no_torch():
    code = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))\n"
    code += "from distquant.cli import main; main(['compat', 'nvidia', '--help'])"
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "--calib_size" in out and out.endswith("False\n")


@pytest.mark.usefixtures("any_text")
def test_nvidias_defaults(tiny, tmp_path, monkeypatch):
    model = tiny(num_hidden_layers=1, max_position_embeddings=32)
    with serve(named_repositories()) as hub:
        point_at(hub.url, monkeypatch, tmp_path)
        output = distquant("compat", "nvidia", "--model_dir", model, "--cache_dir", "cache")
    assert hub.sent.keys() == {"abisee/cnn_dailymail"}
    assert "AMMO" in output.out and "--checkpoint_dir exported_model " in output.out
    config = read_json(Path("exported_model/config.json"))
    assert (config["dtype"], config["quantization"]["quant_algo"]) == ("float16", "FP8")
    assert read_json(Path("exported_model-run/run.json"))["calibration"]["samples"] == 512
    assert flag_value(printed_command(output), "--cache-dir") == "cache"
    distquant("verify", "exported_model", "--run", "exported_model-run")


@pytest.fixture
def nvidia(tiny, text_file):
    """The arguments of a small `compat nvidia` job."""
    return ("compat", "nvidia", "--model_dir", tiny(), "--data", text_file, "--calib_size", 4)


@pytest.mark.parametrize("path", ["my $(model); it's/", "-dash", "deep/er/out"])
def test_nvidias_equals_the_printed_command(path, nvidia):
    command = printed_command(distquant(*nvidia, f"--export_path={path}", "--seed", 7))
    assert "--seed" not in command
    assert digests(Path(path)) == digests(run_elsewhere(command))


@pytest.mark.parametrize(
    ("flags", "export", "algorithms"),
    [
        ("--kv_cache_dtype int8", "tensorrt-llm:float", (None, "INT8")),
        ("--qformat fp8 --kv_cache_dtype fp8 --pp_size 3", "tensorrt-llm:fp8", ("FP8", "FP8")),
        ("--qformat int4_awq --awq_block_size 64", "tensorrt-llm:w4", ("W4A16_AWQ", None)),
        ("--qformat int8_wo --device cpu --device_map auto", "tensorrt-llm:w8", ("W8A16", None)),
        (
            "--qformat nvfp4 --tp_size 2 --batch_size 2 --rounding nearest",
            "modelopt:nvfp4",
            ("NVFP4", None),
        ),
        (
            "--qformat fp8 --target modelopt --calib_max_seq_length 48",
            "modelopt:fp8",
            ("FP8", None),
        ),
    ],
)
def test_nvidias_later_flags(flags, export, algorithms, tiny, text_file):
    given = ("--model_dir", tiny(**models.TILED), "--calib_dataset", text_file, "--calib_size", 6)
    for _ in range(2):  # The second time finds the files of the first.
        output = distquant("compat", "nvidia", *given, "--output_dir", "out", *flags.split())
    command = printed_command(output)
    assert (flag_value(command, "--export"), flag_value(command, "--dtype")) == (export, "float16")
    assert digests(Path("out")) == digests(run_elsewhere(command))

    is_engine = export.startswith("tensorrt-llm")
    assert ("trtllm-build --" in output.out) == is_engine
    assert ("--backend pytorch" in output.out) != is_engine
    labels_file = "config.json" if is_engine else "hf_quant_config.json"
    labels = read_json(Path("out", labels_file))["quantization"]
    assert (labels["quant_algo"], labels["kv_cache_quant_algo"]) == algorithms


@pytest.mark.parametrize(
    ("flags", "equivalent"),
    [
        ("--qformat w4a8_awq", "--qformat int4_awq or nvfp4"),
        ("--autoq_format fp8,int4_awq --auto_quantize_bits 5.8", "--promote-to"),
        ("--nemo_ckpt_path a.nemo", "--model_dir"),
        ("--quantize_lm_head", "stays in float"),
        ("--cp_size 2", "Leave out --cp_size"),
        ("--qformat nvfp4 --target tensorrt-llm", "export to modelopt"),
        ("--output_dir a --export_path b", "Give one"),
    ],
)
def test_nvidias_flags_that_we_lack_name_our_equivalent(flags, equivalent, nvidia):
    assert equivalent in refusal(*nvidia, *flags.split())
    assert not list(Path().iterdir())


def test_nvidias_again_replaces_only_its_own_files(nvidia, monkeypatch):
    folder = Path("exported_model")
    distquant(*nvidia, "--tp_size", 2)
    assert (folder / "rank1.safetensors").exists()
    monkeypatch.setattr("os.link", Mock(side_effect=PermissionError))
    distquant(*nvidia, "--qformat", "int8_sq")
    assert read_json(folder / "config.json")["quantization"]["quant_algo"] == "W8A8_SQ_PER_CHANNEL"
    assert not (folder / "rank1.safetensors").exists()
    assert "--overwrite" in refusal(*nvidia, "--calib_size", 5)
    distquant(*nvidia, "--calib_size", 5, "--overwrite")
    for name in ("llama_tp1.json", "config.json"):
        (folder / name).write_text("mine")
        before = digests(folder)
        assert f"{name} is in the way" in refusal(*nvidia, "--overwrite")
        assert digests(folder) == before
    assert sorted(path.name for path in Path().iterdir()) == [folder.name, f"{folder.name}-run"]


@pytest.fixture
def amd_model(tiny):
    return shutil.copytree(tiny(), Path("llama-2-wts-hf/7B_chat"))


def assert_amds_files(model):
    """Quantize a model with torch, as AMD's script does, and compare the exported files with it."""
    torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, torch.qint8, inplace=True)
    pickled = torch.load("quantized_llama2_7B_chat.pth", weights_only=False)
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "in_features")}
    file_names = {path.name for path in Path("weights_7B_chat").iterdir()}
    assert file_names == {f"{name}.npz" for name in layers}
    for name, layer in layers.items():
        codes = np.load(f"weights_7B_chat/{name}.npz")["weight_q"]
        assert np.array_equal(codes, layer.weight().int_repr().numpy()), name
        assert np.array_equal(codes, pickled.get_submodule(name).weight().int_repr().numpy())
    norm = "model.layers.1.input_layernorm.weight"
    torch.testing.assert_close(pickled.get_parameter(norm), model.get_parameter(norm))


def test_amds_dynamic_mode_and_reading(amd_model):
    command = printed_command(distquant("compat", "amd", "--quant_mode", "dyn"))
    assert_amds_files(models.load(amd_model))
    assert digests(Path("weights_7B_chat")) == digests(run_elsewhere(command) / "weights")
    output = distquant("compat", "amd", "--action", "read")
    assert printed_command(output) == ["inspect", "weights_7B_chat"]
    assert output.out.count("weight_q") == 22 and "[320, 64]" in output.out


def test_amds_smoothing_takes_the_published_statistics(amd_model, tmp_path, monkeypatch):
    model = models.load(amd_model)
    layers_after_norm = {
        "input_layernorm": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "post_attention_layernorm": ["mlp.gate_proj", "mlp.up_proj"],
    }
    # Make up statistics, and smooth the model with them as SmoothQuant does.
    scales = {}
    for index, block in enumerate(model.model.layers):
        for norm, names in layers_after_norm.items():
            peak = torch.rand(64) * 9 + 1
            for name in names:
                scales[f"model.layers.{index}.{name}"] = peak
            weights = [block.get_submodule(name).weight for name in names]
            scale = peak.pow(0.5) / torch.cat(weights).abs().amax(0).pow(0.5)
            block.get_submodule(norm).weight.div_(scale)
            for weight in weights:
                weight.mul_(scale)

    path = tmp_path / "aie/ext/smoothquant/act_scales/llama2-7b-gateproj.pt"
    path.parent.mkdir(parents=True)
    torch.save(scales, path)
    monkeypatch.setenv("PYTORCH_AIE_PATH", str(tmp_path / "aie"))
    assert flag_value(printed_command(distquant("compat", "amd")), "--act-scales") == str(path)
    assert_amds_files(model)


@pytest.mark.parametrize("published", [False, True])
def test_amds_smoothing_calibrates_on_given_text(
    published, amd_model, text_file, tmp_path, monkeypatch
):
    if published:
        write_json(tmp_path / "ext/smoothquant/act_scales/llama2-7b-gateproj.pt", "not read")
    monkeypatch.setenv("PYTORCH_AIE_PATH", str(tmp_path))
    Path("few.jsonl").write_text("".join(text_file.read_text().splitlines(True)[:4]))
    distquant("compat", "amd", "--quant_mode", "dyn")
    assert "Leave out --data" in refusal("compat", "amd", "--quant_mode", "dyn", "--data", "a.txt")
    unsmoothed = digests(Path("weights_7B_chat"))
    assert "Calibrating" in distquant("compat", "amd", "--data", "few.jsonl").err
    assert read_json(Path("weights_7B_chat-smooth-run/run.json"))["calibration"]["samples"] == 4
    changed = {name for name, _ in digests(Path("weights_7B_chat")).items() - unsmoothed.items()}
    changed_layers = {name.split(".")[-2] for name in changed}
    assert changed_layers == {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}


@pytest.mark.parametrize("name", ["weights_7B_chat/lm_head.npz", "quantized_llama2_7B_chat.pth"])
def test_amds_keeps_what_the_old_script_wrote(name, amd_model):
    Path("weights_7B_chat").mkdir()
    Path(name).write_text("mine")
    assert f"{name} is in the way" in refusal("compat", "amd", "--quant_mode", "dyn")
    assert Path(name).read_text() == "mine"


def test_amds_mistakes():
    assert "no llama-2-wts-hf/7B_chat" in refusal("compat", "amd")
    assert "no weights_7B" in refusal("compat", "amd", "--model_name", "7B", "--action", "read")
    assert "is a path" in refusal("compat", "amd", "--model_name", "../7B")
    assert not any(Path().iterdir())


@pytest.fixture
def meta_model(tiny):
    return tiny(intermediate_size=192)


@pytest.fixture
def meta(meta_model):
    """The arguments of a `compat meta` job that writes to `out`."""
    return ("compat", "meta", "--model-path", meta_model, "--output-dir", "out")


@pytest.mark.parametrize(("size", "shards"), [(None, 1), ("13bf", 2), ("34B", 4), ("70B", 8)])
def test_metas_shards(size, shards, meta):
    size_flag = ("--model_size", size) if size else ()
    command = printed_command(distquant(*meta, *size_flag))
    assert len(list(Path("out").glob("consolidated.0?.pth"))) == shards
    table = torch.load("out/consolidated.00.pth")["tok_embeddings.weight"]
    assert (table.dtype, table.shape) == (torch.bfloat16, (models.VOCAB, 64 // shards))
    assert digests(Path("out")) == digests(run_elsewhere(command))


def test_metas_keeps_the_users_files(meta, meta_model):
    Path("out").mkdir()
    Path("out/params.json").write_text(json.dumps(PARAMS))
    Path("out/notes.txt").write_text("mine")
    before = digests(Path("out"))
    output = distquant(*meta, "--model-size", "13B")
    assert "Kept your params.json" in output.out
    after = digests(Path("out"))
    assert before.items() < after.items() and not any(Path("out").glob(".*"))
    assert after["consolidated.01.pth"] in digests(run_elsewhere(printed_command(output))).values()
    subprocess.run(["md5sum", "--check", "--quiet", "checklist.chk"], cwd="out", check=True)
    assert "equal the model's" in distquant("verify", "out", "--model", meta_model).out
    distquant(*meta, "--model-size", "13B")
    assert "--overwrite" in refusal(*meta)
    assert digests(Path("out")) == after
    distquant(*meta, "--overwrite")
    assert before.items() < digests(Path("out")).items()
    assert [path.name for path in Path("out").glob("*.pth")] == ["consolidated.00.pth"]


def test_metas_replaces_the_params_that_it_derived_until_they_are_edited(meta):
    distquant(*meta, "--model-size", "70B")
    distquant(*meta, "--overwrite")
    assert read_json(Path("out/params.json"))["n_kv_heads"] == 2
    write_json(Path("out/params.json"), PARAMS)
    distquant(*meta)
    assert read_json(Path("out/params.json")) == PARAMS
    distquant("verify", "out")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n_layers": 32}, "`n_layers` 32, but these weights need 3"),
        ({"n_kv_heads": None}, "`n_kv_heads` 8, but these weights need 2"),
        ({"multiple_of": 256}, "of 256, but these weights need 192"),
        ({"multiple_of": "64"}, "positive `multiple_of`"),
        ({"norm_eps": 1e-5}, "`norm_eps` 1e-05, but these weights need 1e-06"),
        ({"use_qk_norm": True}, "sets `use_qk_norm`"),
        ({"vocab_size": 32000}, "`vocab_size` 32000"),
        ({"rope_theta": 500000}, "`rope_theta` 500000"),
    ],
)
def test_metas_refuses_the_params_of_another_model(change, message, meta):
    write_json(Path("out/params.json"), PARAMS | change)
    assert message in refusal(*meta)
    assert [path.name for path in Path("out").iterdir()] == ["params.json"]


@pytest.mark.parametrize("name", ["consolidated.03.pth", "checklist.chk", "tokenizer.model"])
def test_metas_refuses_files_that_would_not_fit_the_shards(name, meta, meta_model):
    model = shutil.copytree(meta_model, Path("model"))
    (model / "tokenizer.model").write_text("the model's")
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    assert f"{name} is in the way" in refusal(*meta, "--model-path", model)
    assert Path("out", name).read_text() == "mine"


def test_metas_takes_a_model_that_llama_2s_layout_cannot(tiny):
    output = distquant(
        "compat", "meta", "--model_path", tiny(rope_theta=500000.0), "--output_dir", "out"
    )
    assert flag_value(printed_command(output), "--meta-layout") == "llama3"
    assert read_json(Path("out/params.json"))["rope_theta"] == 500000


def test_tenstorrents(meta):
    distquant(*meta, "--model-size", "13B")
    repack = ("compat", "tenstorrent", "out", "chunks", 2)
    assert "this model's is 3" in refusal(*repack, "-n", 80)
    assert "this model's is 64" in refusal(*repack, "-hs", 8192)
    assert "no folder some/where" in refusal("compat", "tenstorrent", "some/where", "chunks", 2)
    assert "source itself" in refusal("compat", "tenstorrent", "out", "out", 2)
    command = printed_command(distquant(*repack, "-n", 3, "-hs", 64))
    names = sorted(path.name for path in Path("chunks").glob("*.pth"))
    assert names == ["layers_0-1.pth", "layers_2-2.pth"]
    assert digests(Path("chunks")) == digests(run_elsewhere(command))
    assert "equal the model's" in distquant("verify", "chunks", "--model", "out").out

    write_json(Path("kept/params.json"), PARAMS)
    distquant("compat", "tenstorrent", "out", "kept", 5)
    assert read_json(Path("kept/params.json")) == PARAMS and Path("kept/layers_0-2.pth").exists()
