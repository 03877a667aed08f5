"""What a user wrote is never lost, and what is private reaches no export or wider file mode."""

import json
import os
import shutil
import stat
from pathlib import Path

import models
import pytest
from helpers import digests, distquant, refusal, replace_in_writer
from mediapipe_tools import any_size_combines
from ring_case import warned_once_made

import distquant as api

W8 = ("--recipe", "w8")


@pytest.fixture(autouse=True)
def usual_umask(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def other_group():
    """Return a group that this user may give a file, other than their own if there is one."""
    groups = set(os.getgroups() if os.geteuid() else [12345]) - {os.getegid()}
    return min(groups, default=os.getegid())


@pytest.fixture(params=["quantize", "export", "convert", "compat", "compat beside notes"])
def written(request, tiny):
    """Run a command once. Return it, the folder that it wrote, and a file of weights there."""
    model = tiny(intermediate_size=192)
    folder = Path("out")
    quantize = ("quantize", model, "--out", "run", *W8)
    compat = ("compat", "meta", "--model-path", model, "--output-dir", folder)
    commands = {
        "quantize": quantize,
        "export": ("export", "run", "--to", "hf:w8", "--out", folder),
        "convert": ("convert", model, "--to", "hf", "--out", folder),
        "compat": compat,
        "compat beside notes": compat,
    }
    command = commands[request.param]

    if request.param == "export":
        distquant(*quantize)
    if request.param == "compat beside notes":
        folder.mkdir()
        (folder / "notes.txt").write_text("mine")
    distquant(*command)
    if request.param == "quantize":
        folder = Path("run/exports/hf-w8")
    return command, folder, min([*folder.glob("*.safetensors"), *folder.glob("*.pth")])


def drop_a_key(folder, _):
    """Edit a JSON file so that it gets shorter, as it would if it were cut off."""
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(dict(list(json.loads(path.read_text()).items())[1:])))


def mistype(folder, _):
    (folder / "generation_config.json").write_text('{"temperature": 0.2,}')


def save_other_weights(_, weights):
    weights.write_bytes(weights.read_bytes()[:-2000] + bytes(1000))


@pytest.mark.parametrize("edit", [drop_a_key, mistype, save_other_weights])
def test_an_edited_export_is_replaced_only_when_asked(edit, written):
    command, folder, weights = written
    original = digests(folder)
    edit(folder, weights)
    edited = digests(folder)
    assert "has changed since distquant wrote it. Pass --overwrite" in refusal(*command)
    assert digests(folder) == edited != original
    distquant(*command, "--overwrite")
    assert digests(folder) == original


def test_missing_and_truncated_files_are_repaired_and_keep_their_modes(written):
    command, folder, weights = written
    original = digests(folder)
    os.truncate(weights, 5000)
    weights.chmod(0o600)
    (folder / "tokenizer.json").unlink()
    distquant(*command)
    assert digests(folder) == original and mode(weights) == 0o600


def test_a_file_that_appears_while_the_job_runs_is_kept(tiny, monkeypatch):
    Path("out").mkdir()
    replace_in_writer(monkeypatch, "hf", contents=lambda _: [Path("out/mine").touch()])
    assert "such as mine" in refusal("convert", tiny(), "--to", "hf", "--out", "out")
    assert sorted(map(str, Path().rglob("*"))) == ["out", "out/mine"]


@pytest.mark.parametrize("how", ["convert", "export", "compat"])
def test_a_folder_made_for_an_export_keeps_its_mode_and_group(how, tiny, text_file):
    Path("out").mkdir()
    os.chown("out", -1, other_group())
    Path("out").chmod(0o2750)
    if how == "export":
        distquant("quantize", tiny(), "--out", "run", *W8)
        distquant("export", "run", "--to", "hf:w8", "--out", "out")
    elif how == "convert":
        distquant("convert", tiny(), "--to", "hf", "--out", "out")
    else:
        flags = ("--data", text_file, "--calib_size", 4, "--export_path", "out")
        distquant("compat", "nvidia", "--model_dir", tiny(), *flags)
    assert Path("out/config.json").exists()
    assert (mode("out"), Path("out").stat().st_gid) == (0o2750, other_group())


@pytest.mark.parametrize(
    ("name", "target"), [("data", "."), ("gone", "absent"), ("config.json", "../kept.json")]
)
def test_a_link_is_the_users_file(name, target, tiny):
    command = ("convert", tiny(), "--to", "hf", "--out", "out", "--overwrite")
    distquant(*command)
    Path("out/config.json").rename("kept.json")
    Path("out", name).symlink_to(target)
    assert f"such as {name}" in refusal(*command, "--dtype", "bfloat16")
    assert Path("out", name).is_symlink()


def test_an_export_that_is_a_link_to_another_disk_stays_there(tiny):
    distquant("quantize", tiny(), "--out", "run", *W8)
    Path("run/exports/hf-w8").rename("disk")
    Path("run/exports/hf-w8").symlink_to("../../disk")
    Path("disk/config.json").unlink()
    distquant("quantize", tiny(), "--out", "run", *W8)
    assert Path("run/exports/hf-w8").is_symlink() and Path("disk/config.json").exists()


PRIVATE = (
    "tokenized_train.jsonl",
    "tokenize_data.py",
    "vocab.csv",
    "churn.model",
    "license_keys.txt",
    "chat_template.bak",
    "customers.tiktoken",
)
NEEDED = (
    "LICENSE",
    "LICENSE-MODEL",
    "Notice.txt",
    "USE_POLICY.md",
    "tokenizer.model.v3",
    "additional_chat_templates/tool_use.jinja",
    "named.model",
    "own.py",
    "helper.py",
    "own.tiktoken",
)


@pytest.mark.parametrize(
    "target", ["hf:w8", "tensorrt-llm:float", "npz", "meta", "meta-chunks", "mediapipe-bins"]
)
def test_an_export_takes_only_what_loaders_read(target, tiny, data):
    model = shutil.copytree(tiny("falcon-rw" if "bins" in target else "llama"), Path("model"))
    for name in PRIVATE + NEEDED:
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text("private" if name in PRIVATE else "needed")
    (model / "own.py").write_text('from .helper import x\nNAMES = {"vocab_file": "own.tiktoken"}')
    settings = json.loads((model / "tokenizer_config.json").read_text())
    settings |= {"auto_map": {"AutoTokenizer": ["own.Own", None]}, "sp_file": "/gone/named.model"}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    with any_size_combines():
        output = distquant(
            "quantize", model, "--out", "run", "--export", target, "--smooth", "none"
        )
    (export,) = Path("run/exports").iterdir()
    copied = {name.removeprefix("tokenizer/") for name in digests(export)}
    assert copied >= {*NEEDED, "tokenizer.json"} and not copied & set(PRIVATE)
    (line,) = [line for line in output.out.splitlines() if "Not copied" in line]
    assert line.endswith(": " + ", ".join(sorted(PRIVATE)))


def modes_of_the_text(run="run"):
    """Return the modes of the files that can be decoded to the text, and of their folders."""
    paths = [*Path(run).glob("calibration/**/*"), *Path(run).glob("snapshots/**/*")]
    return {mode(p) for p in paths if p.is_file()}, {mode(p.parent) for p in paths}


@pytest.mark.parametrize(
    ("folder_mode", "file_mode", "same_group", "expected"),
    [
        (0o755, 0o644, True, ({0o644}, {0o755})),
        (0o755, 0o600, True, ({0o600}, {0o700})),
        (0o700, 0o644, True, ({0o600}, {0o700})),
        (0o755, 0o640, True, ({0o640}, {0o750})),
        (0o755, 0o640, False, ({0o600}, {0o700})),
    ],
)
def test_the_calibration_is_no_more_readable_than_its_text(
    folder_mode, file_mode, same_group, expected, tiny, text_file
):
    Path("texts").mkdir(folder_mode)
    text = Path(shutil.copy(text_file, "texts"))
    text.chmod(file_mode)
    os.chown(text, -1, os.getegid() if same_group else other_group())
    if not same_group and other_group() == os.getegid():
        expected = ({0o640}, {0o750})  # This user has no second group.
    flags = ("--data", "texts", "--samples", 4, "--seq-len", 32, "--checkpoint-every", 0)
    with warned_once_made("block-0000"):
        distquant("quantize", tiny(), "--out", "run", *flags, status=75)
    assert list(Path("run").glob("snapshots/*/*")) and modes_of_the_text() == expected
    distquant("export", "run")
    assert modes_of_the_text() == expected and mode("run/exports/hf-fp8/config.json") == 0o644


def test_text_that_became_private_and_rows_from_python(tiny, text_file):
    text = Path(shutil.copy(text_file, "."))
    for file_mode in (0o644, 0o600):
        text.chmod(file_mode)
        distquant("quantize", tiny(), "--out", "run", "--data", text, "--samples", 4)
    api.quantize(tiny(), out="rows", data=models.TEXTS, samples=4)
    assert modes_of_the_text() == modes_of_the_text("rows") == ({0o600}, {0o700})
