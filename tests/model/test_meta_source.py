"""Meta folders as the source model: round trips, resharding, and damaged folders."""

import json
import pickle
import shutil

import models
import pytest
import torch
from helpers import digests, distquant, refusal
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from distquant.model.formats.hub import locate
from distquant.model.formats.meta import params as meta_params
from distquant.model.opening import open_source

LLAMA2 = ("--meta-layout", "llama2")


def convert(source, out, target, *flags):
    distquant("convert", source, "--to", target, "--out", out, *flags)
    return out


def as_meta_ships_it(folder):
    """Delete all but the weights and params.json from a folder, and return the folder."""
    for path in folder.iterdir():
        if path.suffix != ".pth" and path.name != "params.json":
            path.unlink()
    return folder


def edit_params(folder, **changes):
    path = folder / "params.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, changes):
    """Add or replace tensors in a shard, and remove those that `changes` maps to None."""
    tensors = torch.load(path) | changes
    torch.save({name: t for name, t in tensors.items() if t is not None}, path)


def assert_same_model(got, original):
    got_tensors = load_file(got / "model.safetensors")
    original_tensors = load_file(original / "model.safetensors")
    torch.testing.assert_close(got_tensors, original_tensors, rtol=0, atol=0)
    tokens = models.some_tokens()
    assert torch.equal(models.load(got)(tokens).logits, models.load(original)(tokens).logits)


@pytest.fixture(scope="module")
def meta_folders(tiny, tmp_path_factory):
    """Return a folder that holds the tiny Llama in each of Meta's layouts."""
    root = tmp_path_factory.mktemp("meta")
    convert(tiny(), root / "shards", "meta", "--shards", 4)
    convert(tiny(), root / "llama2", "meta", "--shards", 2, *LLAMA2)
    convert(tiny(), root / "chunks", "meta-chunks", "--chunk-size", 1)
    return root


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"dtype": torch.bfloat16, "tie_word_embeddings": True}),
        ("mistral", {"dtype": torch.float16, "sliding_window": None}),
    ],
)
@pytest.mark.slow
def test_a_trip_through_every_layout_changes_nothing(name, settings, tiny, tmp_path):
    model = tiny(name, **settings)
    folder = model
    steps = [("meta", "--shards", 8, *LLAMA2), ("meta-chunks",), ("meta", "--shards", 4), ("hf",)]
    for number, step in enumerate(steps):
        folder = convert(folder, tmp_path / f"{number}", *step)
        direct = convert(model, tmp_path / f"direct{number}", *step)
        assert digests(folder) | {"distquant.json": 0} == digests(direct) | {"distquant.json": 0}
    assert_same_model(folder, model)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("flags", [("--shards", 2, *LLAMA2), ("--shards", 8)])
def test_metas_own_folders_convert_exactly(tied, flags, tiny, tmp_path):
    model = tiny(tie_word_embeddings=tied)
    folder = as_meta_ships_it(convert(model, tmp_path / "meta", "meta", *flags))
    edit_params(folder, vocab_size=-1)
    for shard in folder.glob("*.pth"):
        edit_tensors(shard, {"rope.freqs": torch.ones(4)})
    assert_same_model(convert(folder, tmp_path / "hf", "hf"), model)


def test_sixteen_unpadded_shards_are_joined_by_number(tiny, tmp_path):
    model = tiny(num_attention_heads=16)
    folder = convert(model, tmp_path / "meta", "meta", "--shards", 16)
    for rank in range(10):
        (folder / f"consolidated.0{rank}.pth").rename(folder / f"consolidated.{rank}.pth")
    assert_same_model(convert(folder, tmp_path / "hf", "hf"), model)


def test_repeated_heads_that_were_trained_apart_are_kept(meta_folders, tmp_path):
    folder = shutil.copytree(meta_folders / "shards", tmp_path / "meta")
    (folder / "checklist.chk").unlink()
    head = torch.ones(8, 64)
    edit_tensors(folder / "consolidated.03.pth", {"layers.1.attention.wv.weight": head})
    source = open_source(locate(str(folder)))
    assert source.arch.kv_heads == 4
    assert torch.equal(source.block(1)["v.weight"][24:], head)


@pytest.mark.parametrize("as_shipped", [False, True])
@pytest.mark.parametrize(
    ("keys", "factors"),
    [({}, (8, 4)), ({"rope_scaling_factor": 16, "rope_high_freq_factor": 2}, (16, 2))],
)
def test_an_edited_params_json_wins(as_shipped, keys, factors, meta_folders, tiny, tmp_path):
    folder = shutil.copytree(meta_folders / "shards", tmp_path / "meta")
    edit_params(folder, rope_theta=5e5, use_scaled_rope=True, norm_eps=1e-3, **keys)
    if as_shipped:
        as_meta_ships_it(folder)
    config = open_source(locate(str(folder))).config
    rope = config.rope_parameters
    assert (rope["rope_theta"], rope["factor"], rope["high_freq_factor"]) == (5e5, *factors)
    assert config.rms_norm_eps == 1e-3
    original_eos = open_source(locate(str(tiny()))).config.eos_token_id
    assert config.eos_token_id == (2 if as_shipped else original_eos)


def test_keys_that_change_nothing_are_taken(meta_folders, tiny, tmp_path):
    folder = shutil.copytree(meta_folders / "shards", tmp_path / "meta")
    edit_params(folder, use_qk_norm=False, head_dim=8, max_seq_len=99, nope_layer_interval=None)
    assert_same_model(convert(folder, tmp_path / "hf", "hf"), tiny())


@pytest.mark.parametrize("spelling", ["{} *{}\r\n", "{}  ./{}\n"])
def test_a_shard_that_is_changed_later_fails_the_checklist(spelling, meta_folders, tmp_path):
    folder = shutil.copytree(meta_folders / "shards", tmp_path / "meta")
    lines = (folder / "checklist.chk").read_text().splitlines()
    respelt = [spelling.format(*line.split()) for line in lines]
    (folder / "checklist.chk").write_text("".join(respelt))
    convert(folder, tmp_path / "before", "hf")

    weight_bytes = torch.load(folder / THIRD)[W2].numpy().tobytes()
    with (folder / THIRD).open("r+b") as shard:
        shard.seek(shard.read().index(weight_bytes))
        shard.write(bytes(64))
    message = refusal("convert", folder, "--to", "hf", "--out", tmp_path / "after")
    assert f"{THIRD} fails its checksum in checklist.chk" in message


@pytest.mark.parametrize(
    ("dim", "layers", "factor"), [(2048, 16, 32), (3072, 28, 32), (4096, 32, 8)]
)
def test_small_llama_3_2_gets_its_own_rope_factor(dim, layers, factor):
    given = {"dim": dim, "n_layers": layers, "n_heads": 32, "use_scaled_rope": True}
    config = meta_params.make_config(meta_params.with_defaults(given), 128256, 8192)
    assert config["rope_scaling"]["factor"] == factor


@pytest.fixture(scope="module")
def checkpoints(meta_folders, tiny):
    folders = (tiny(), meta_folders / "shards", meta_folders / "llama2", meta_folders / "chunks")
    opened = [open_source(locate(str(folder))).checkpoint for folder in folders]
    return pickle.loads(pickle.dumps(opened))  # Workers get them so.


BOUND = st.none() | st.integers(-70, 70) | st.integers(0, 330)


@given(start=BOUND, stop=BOUND, step=st.none() | st.integers(1, 100))
def test_any_rows_can_be_read(checkpoints, start, stop, step):
    original, *others = checkpoints
    rows = slice(start, stop, step)
    for name in [name for name in original if "layers.0" in name or "layers" not in name]:
        expected = original[name].read(rows)
        assert all(torch.equal(other[name].read(rows), expected) for other in others), name


def test_a_meta_folder_calibrates_as_its_original(meta_folders, tiny, data, tmp_path):
    for name, model in (("meta", meta_folders / "shards"), ("hf", tiny())):
        distquant("quantize", model, "--out", tmp_path / name, "--recipe", "int8", *data)
    assert digests(tmp_path / "meta/exports") == digests(tmp_path / "hf/exports")


def remove(*names):
    def damage(folder):
        for name in names:
            (folder / name).unlink()

    return damage


def copy(name, to):
    return lambda folder: shutil.copy(folder / name, folder / to)


def change(file, name, tensor):
    return lambda folder: edit_tensors(folder / file, {name: tensor})


def params(**changes):
    return lambda folder: edit_params(folder, **changes)


FIRST, SECOND, THIRD, FOURTH = (f"consolidated.0{rank}.pth" for rank in range(4))
W2 = "layers.1.feed_forward.w2.weight"


@pytest.mark.parametrize(
    ("kind", "damage", "message"),
    [
        ("shards", remove(SECOND), f"lacks {SECOND}"),
        ("shards", remove(THIRD, FOURTH), "holds 2 of a model's shards"),
        ("shards", remove(SECOND, THIRD, FOURTH), "is one of 4. Copy every shard"),
        ("shards", remove(FIRST, SECOND, THIRD, FOURTH), "has no weights"),
        ("shards", remove("params.json"), "has no params.json"),
        ("shards", copy(FIRST, "consolidated.04.pth"), "Move the others away"),
        ("shards", copy(FIRST, "consolidated.0.pth"), "both shard 0"),
        ("shards", copy(FIRST, "backup.pth"), "holds backup.pth"),
        ("shards", copy(FIRST, "layers_0-2.pth"), "holds layers_0-2.pth"),
        ("shards", lambda folder: (folder / THIRD).write_bytes(b""), "cut short"),
        ("shards", change(THIRD, W2, None), f"{THIRD} lacks {W2}"),
        ("shards", change(THIRD, "output.bias", torch.ones(80)), "holds output.bias"),
        ("shards", change(THIRD, W2, torch.ones(40, 64)), "imply [64, 40]"),
        ("shards", change(FIRST, W2, torch.ones(64, 40).to(torch.float8_e4m3fn)), "is FP8"),
        ("shards", params(n_layers=2), "holds layers.2."),
        ("shards", params(dim=128), "imply"),
        ("shards", params(n_heads="8"), "number for `n_heads`"),
        ("shards", params(n_heads=7), "head counts"),
        ("shards", params(vision_chunk_size=560), "vision model"),
        ("shards", params(use_qk_norm=True), "sets `use_qk_norm`"),
        ("shards", params(use_rope=False), "sets `use_rope`"),
        ("shards", params(head_dim=16), "sets `head_dim`"),
        ("shards", params(rope_scaling_factor=32), "without `use_scaled_rope`"),
        ("shards", params(use_scaled_rope="false"), "true or false"),
        ("shards", change(THIRD, "norm.weight", torch.zeros(64)), "of two models"),
        ("shards", change(SECOND, "layers.2.ffn_norm.weight", torch.zeros(64)), "of two models"),
        ("shards", copy(FIRST, SECOND), f"{SECOND} fails its checksum"),
        ("chunks", remove("layers_1-1.pth"), "lack layers 1-1 of the 3"),
        ("chunks", remove("layers_0-0.pth", "layers_1-1.pth"), "lack layers 0-1"),
        ("chunks", copy("layers_1-1.pth", "layers_1-2.pth"), "overlap"),
        ("chunks", change("layers_1-1.pth", W2, torch.ones(128, 80)), "imply [64, 160]"),
    ],
)
def test_damaged_folders_are_refused(kind, damage, message, meta_folders, tmp_path):
    folder = shutil.copytree(meta_folders / kind, tmp_path / "meta")
    damage(folder)
    assert message in refusal("convert", folder, "--to", "hf", "--out", tmp_path / "hf")
    assert not (tmp_path / "hf").exists()
