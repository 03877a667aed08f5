"""`inspect` and `verify` on every target, on conversions and on runs; and exports that break."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import digests, distquant, refusal, replace_in_writer
from mediapipe_tools import any_size_combines
from safetensors.torch import load_file, save_file

from distquant.base.files import checksum, read_json, write_json
from distquant.config import TARGETS
from distquant.store.run import Run, read_run
from distquant.writers import writer_for

every_target = pytest.mark.parametrize("target", TARGETS)
LAYOUT = ("--tp", 2, "--shards", 2, "--chunk-size", 2)
LLAMA_TARGETS = [target for target in TARGETS if target != "mediapipe-bins"]


@pytest.fixture(scope="module")
def made(tiny, data, tmp_path_factory):
    """Return two runs that between them hold every target, and the first command's output."""
    llama = tmp_path_factory.mktemp("llama")
    falcon = tmp_path_factory.mktemp("falcon")
    exports = [f"--export={target}" for target in LLAMA_TARGETS]
    exports += ["--group-size", 32]
    output = distquant("quantize", tiny(), "--out", llama, *data, *exports, *LAYOUT)
    with any_size_combines():
        distquant("quantize", tiny("falcon-rw"), "--out", falcon, "--export", "mediapipe-bins")
    return llama, falcon, output


@pytest.fixture
def run(made, tmp_path):
    return shutil.copytree(made[0], tmp_path / "run")


def export_of(target, *runs):
    """Return the folder of this target's export, in whichever of the runs has one."""
    for run in runs:
        for record in run.glob("exports/*/distquant.json"):
            if read_json(record)["target"] == target:
                return record.parent
    raise LookupError(target)


@pytest.fixture
def export(target, made, tmp_path):
    """Return a copy of the target's export, away from its run, and that run."""
    original = export_of(target, *made[:2])
    return shutil.copytree(original, tmp_path / "moved"), original.parent.parent


def listed(path):
    return json.loads(distquant("inspect", path, "--json").out)["tensors"]


def heaviest(folder):
    """Return the name of the file that holds the largest tensor."""
    return max(listed(folder), key=lambda tensor: tensor["size"])["file"]


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def alter(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def remove(path):
    path.unlink()


every_damage = pytest.mark.parametrize("damage", [remove, truncate, alter])


def alter_a_tensor(path):
    """Change a value of a file's largest matrix, and leave the file well formed."""
    if path.suffix in (".safetensors", ".pth"):
        load = load_file if path.suffix == ".safetensors" else torch.load
        save = save_file if path.suffix == ".safetensors" else torch.save
        tensors = {name: tensor.clone() for name, tensor in load(path).items()}
        largest = max(tensors.values(), key=torch.numel)
        largest.view(torch.uint8)[-1, -1] ^= 0x80
        save(tensors, path)
    else:
        content = np.fromfile(path, np.uint8)
        start = len(content) * 3 // 4 if path.suffix != ".litertlm" else len(content) - 4096
        content[start : start + 64] ^= 0x40
        content.tofile(path)


def cover_up(folder, name):
    """Put an altered file's new checksum into the export's record."""
    record = read_json(folder / "distquant.json")
    record["files"][name] = checksum(folder / name)
    write_json(folder / "distquant.json", record)


def test_one_calibration_feeds_every_target(made):
    run, _, output = made
    names = {path.name for path in (run / "exports").iterdir()}
    assert len(names) == len(LLAMA_TARGETS)
    assert {"tensorrt-llm-fp8-tp2", "meta-float-shards2"} <= names
    starts = [line for line in output.err.splitlines() if line.startswith("Calibrating")]
    assert len(starts) == len(set(starts)) > 0
    lines = distquant("verify", run).out.splitlines()
    assert sum(line.endswith("values equal the run's.") for line in lines) == len(names)


@pytest.mark.parametrize("target", [target for target in TARGETS if target != "imatrix"])
def test_inspect_accounts_for_every_weight(target, export, tiny):
    folder, _ = export
    tensors = listed(folder)
    text = distquant("inspect", folder).out
    assert text.startswith(f"{target}, {TARGETS[target]}")
    assert len(text.splitlines()) == len(tensors) + 3
    source = load_file(
        tiny("llama" if target in LLAMA_TARGETS else "falcon-rw") / "model.safetensors"
    )
    values = 0
    for tensor in tensors:
        values_per_element = 8 if tensor["dtype"] == "int32" else 1  # It packs codes of 4 bits.
        values += int(np.prod(tensor["shape"])) * values_per_element
    assert 1 <= values / sum(tensor.numel() for tensor in source.values()) < 1.2
    assert sum(t["size"] for t in tensors) <= sum(p.stat().st_size for p in folder.rglob("*"))
    scales = [tensor["scales"] for tensor in tensors if tensor["scales"]]
    # A GGUF file has its scales among the codes, where `inspect` doesn't look.
    assert bool(scales) == (TARGETS[target] != "float" and target != "gguf")
    assert all(0 < least <= greatest for least, greatest in scales)
    name = heaviest(folder)
    assert listed(folder / name) == [tensor for tensor in tensors if tensor["file"] == name]


def test_inspect_agrees_with_safetensors(run):
    path = export_of("hf", run) / "model.safetensors"
    expected = {
        name: (str(t.dtype).removeprefix("torch."), list(t.shape), t.nbytes)
        for name, t in load_file(path).items()
    }
    for place in (path.parent, shutil.copy(path, run.parent)):
        assert {t["name"]: (t["dtype"], t["shape"], t["size"]) for t in listed(place)} == expected


def test_inspect_lists_a_run(run):
    text = distquant("inspect", run).out
    assert "exports/hf-fp8" in text and "block-0002.safetensors" in text and "float8" in text


def test_inspect_of_other_files(tiny, run, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    torch.save(shutil.Error(), model / "training_args.bin")
    assert len(listed(model)) == len(load_file(model / "model.safetensors"))
    torch.save([torch.ones(2)], tmp_path / "list.pt")
    (tmp_path / "text.npz").write_text("no archive")
    paths = [tmp_path / name for name in ("list.pt", "text.npz", "absent", "model/config.json")]
    for path in (*paths, export_of("hf", run) / "config.json"):
        assert path.name in refusal("inspect", path)
        assert path.name in refusal("verify", path)


@every_target
def test_a_moved_export_is_checked_against_its_run(target, export, made):
    folder, run = export
    assert "pass --run" in distquant("verify", folder).out
    assert "values equal the run's" in distquant("verify", folder, "--run", run).out
    (other,) = set(made[:2]) - {run}
    assert "was not made from" in refusal("verify", folder, "--run", other)


@every_target
@every_damage
def test_any_damaged_file_is_named(target, damage, export):
    folder, _ = export
    names = list(read_json(folder / "distquant.json")["files"])
    for name in {heaviest(folder), *names[:: len(names) // 4 + 1], names[-1]}:
        content = (folder / name).read_bytes()
        damage(folder / name)
        assert f"{name} is" in refusal("verify", folder)
        (folder / name).write_bytes(content)


@every_target
def test_inspect_names_a_file_that_it_cannot_read(target, export):
    folder, _ = export
    name = "layer_info.txt" if target == "mediapipe-bins" else listed(folder)[0]["file"]
    (folder / name).write_bytes((folder / name).read_bytes()[:10])
    assert f"{name} is truncated" in refusal("inspect", folder)
    remove(folder / name)
    assert f"{name} is missing" in refusal("inspect", folder)


@every_target
def test_a_stray_file_is_named(target, export):
    folder, _ = export
    (folder / ".DS_Store").write_text("")
    distquant("verify", folder)
    path = folder / listed(folder)[0]["file"]
    shutil.copy(path, path.with_name(f"old-{path.name}"))
    assert f"old-{path.name} is no part" in refusal("verify", folder)


@every_target
def test_a_tensor_altered_with_its_checksum_is_caught(target, export, tmp_path):
    folder, run = export
    name = heaviest(folder)
    alter_a_tensor(folder / name)
    cover_up(folder, name)
    distquant("verify", folder)
    assert f"{name} is not as the run wrote it" in refusal("verify", folder, "--run", run)

    # A run keeps no checksums of an export made with --out, so the values must show it.
    forgetful = read_run(shutil.copytree(run, tmp_path / "run"))
    forgetful.exports = {}
    forgetful.commit()
    kind = "sums" if target == "imatrix" else "weight"
    assert f"{kind} differs from the run's" in refusal("verify", folder, "--run", forgetful.folder)


def test_a_dropped_tensor_is_caught(tiny, tmp_path):
    distquant("convert", tiny(), "--to", "meta", "--out", tmp_path)
    tensors = torch.load(tmp_path / "consolidated.00.pth")
    del tensors["layers.1.ffn_norm.weight"]
    torch.save(tensors, tmp_path / "consolidated.00.pth")
    cover_up(tmp_path, "consolidated.00.pth")
    assert "layers.1.ffn_norm.weight" in refusal("verify", tmp_path, "--model", tiny())


@pytest.mark.parametrize("target", ["hf"])
@pytest.mark.parametrize(
    "change",
    [{"target": "onnx"}, {"plan": {}}, {"layout": {"x": 1}}, {"files": []}, {"dtype": "x"}],
)
def test_a_damaged_record_is_named(change, export):
    folder, run = export
    write_json(folder / "distquant.json", read_json(folder / "distquant.json") | change)
    assert "distquant.json" in refusal("verify", folder, "--run", run)
    for damage in (truncate, remove):
        damage(folder / "distquant.json")
        assert "distquant.json" in refusal("verify", folder)


@pytest.mark.parametrize("to", ["hf", "meta", "meta-chunks"])
def test_a_conversion_is_checked_against_its_model(to, tiny, tmp_path):
    distquant("convert", tiny(), "--to", to, "--out", tmp_path, "--dtype", "bfloat16", *LAYOUT)
    assert "equal the model's" in distquant("verify", tmp_path, "--model", tiny()).out
    assert "was not made from" in refusal("verify", tmp_path, "--model", tiny("qwen3"))
    name = heaviest(tmp_path)
    alter_a_tensor(tmp_path / name)
    assert f"{name} is truncated or altered" in refusal("verify", tmp_path)
    cover_up(tmp_path, name)
    assert "weight differs" in refusal("verify", tmp_path, "--model", tiny())


@every_damage
@pytest.mark.parametrize(
    "pattern",
    ["run.json", "calibration/tokens*", "results/fp8*/block-0001*", "exports/hf*/model*"],
)
def test_damage_in_a_run_is_named(pattern, damage, run):
    (path, *_) = run.glob(pattern)
    damage(path)
    assert f"{path.name} is" in refusal("verify", run).splitlines()[-1]


def test_a_stray_file_in_a_run_and_an_export_that_left_it(run, tmp_path):
    moved = shutil.move(export_of("hf", run), tmp_path / "moved")
    (run / "notes.txt").write_text("mine")
    assert "hf-fp8: no longer there" in distquant("verify", run).out
    remove(run / "run.json")  # Its spare stands in for it.
    assert "values equal the run's" in distquant("verify", moved, "--run", run).out
    assert "exports/npz" in distquant("inspect", run).out
    distquant("export", run, "--to", "hf")
    (run / "calibration/block-0009.safetensors").write_text("")
    assert "block-0009.safetensors is no part" in refusal("verify", run)


def test_an_interrupted_run_does_not_verify(tiny, data, tmp_path, monkeypatch):
    commit = Run.commit

    def interrupt(run):
        commit(run)
        if run.results:
            raise KeyboardInterrupt

    monkeypatch.setattr(Run, "commit", interrupt)
    distquant("quantize", tiny(), "--out", tmp_path, *data, status=130)
    assert "is unfinished" in refusal("verify", tmp_path)
    assert "(unfinished)" in distquant("inspect", tmp_path).out


def break_half_way(monkeypatch, target, error):
    """Make a writer raise this error in the middle of its middle file."""
    real_files = writer_for(target).files

    def files(result, layout):
        written = real_files(result, layout)
        name = list(written)[len(written) // 2]

        def write(path):
            written[name](path)
            truncate(path)
            raise error

        return written | {name: write}

    replace_in_writer(monkeypatch, target, files=files)


@every_target
@pytest.mark.parametrize(
    ("error", "status"), [(OSError("No space"), 2), (KeyboardInterrupt(), 130)]
)
def test_a_broken_export_leaves_nothing_and_keeps_the_last(
    target, error, status, made, tmp_path, monkeypatch
):
    llama, falcon, _ = made
    run = shutil.copytree(llama if target in LLAMA_TARGETS else falcon, tmp_path / "run")
    previous = shutil.copytree(export_of("meta", llama), tmp_path / "out/previous")
    before = digests(previous.parent)
    break_half_way(monkeypatch, target, error)
    for out in (previous, previous.with_name("new")):
        with any_size_combines():
            distquant("export", run, "--to", target, "--out", out, "--overwrite", status=status)
    assert digests(previous.parent) == before and list(previous.parent.iterdir()) == [previous]


@pytest.mark.parametrize(
    ("target", "first", "pattern"),
    [
        ("meta", ("--shards", 4), "*.pth"),
        ("meta-chunks", ("--chunk-size", 1), "*.pth"),
        ("tensorrt-llm", ("--tp", 2, "--pp", 3), "*.safetensors"),
    ],
)
def test_a_reused_folder_keeps_no_stale_shard(target, first, pattern, run, tmp_path):
    command = ("export", run, "--to", target, "--out", tmp_path / "out")
    distquant(*command, *first)
    assert len(list((tmp_path / "out").glob(pattern))) >= 3
    assert "--overwrite" in refusal(*command)
    distquant(*command, "--overwrite")
    assert len(list((tmp_path / "out").glob(pattern))) == 1
    assert "values equal" in distquant("verify", tmp_path / "out", "--run", run).out


def test_a_rotated_export_belongs_to_its_rotated_run(tiny, run, tmp_path):
    distquant("quantize", tiny(), "--out", tmp_path / "rotated", "--export", "meta", "--rotate")
    folder = export_of("meta", tmp_path / "rotated")
    assert "values equal" in distquant("verify", folder).out
    assert "was not made from" in refusal("verify", folder, "--run", run)
    moved = shutil.move(folder, tmp_path / "moved")
    assert "Pass --run" in refusal("verify", moved, "--model", tiny())
