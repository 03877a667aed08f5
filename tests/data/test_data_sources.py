"""Folders are read in order, and a mix of sources is the same from flags, YAML and Python."""

import gzip
import json
from pathlib import Path

import datasets
import models
import pytest
import yaml
from byte_tokens import byte_tokenizer, decoded, evaluation_windows
from helpers import distquant as command
from helpers import refusal
from hub_standin import parquet
from hypothesis import given
from hypothesis import strategies as st

import distquant
from distquant.config import DataOptions
from distquant.config.arguments import parse_command
from distquant.data import calibration_rows, folders
from distquant.data.tokens import apportion
from distquant.errors import UserError
from distquant.store.calibration import stored_calibration
from distquant.store.run import read_run
from distquant.submission import ray_job

SMALL = ("--samples", 4, "--seq-len", 16)
MIX = ("--data", "a.txt,weight=3", "--data", "b, c.csv,column=said")


def read(data, reader=calibration_rows, **options):
    return decoded(reader(DataOptions(data=data, **options), byte_tokenizer))


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.fixture(autouse=True)
def two_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write({"a.txt": "a1\na2\na3\na4\n", "b, c.csv": "who,said\nme,b1\nyou,b2\n"})


def test_a_folder_is_its_files_in_order(caplog):
    not_data = dict.fromkeys(["README.md", ".git/a.txt", "__MACOSX/a.txt", "photo.png"], "no")
    files = {
        "part-10.jsonl.gz": gzip.compress(b'{"article": "c"}'),
        "part-2.CSV": "id;text\r\n1;b\r\n",
        "empty.txt": "",
        "more/train-times.parquet": parquet(content=["a"]),
    }
    write({f"rows/{name}": content for name, content in (not_data | files).items()})
    assert read("rows") == ["a", "b", "c"]
    assert "1 of 5 files, such as photo.png" in caplog.text
    write({"rows/part-11.jsonl": "{cut"})
    assert read("rows", samples=3) == ["a", "b", "c"]
    with pytest.raises(UserError, match=r"rows/part-11\.jsonl is not valid JSON at line 1"):
        read("rows")


def test_a_folder_of_text_is_scored_as_it_is():
    write({"rows/1.txt": "ab\ncd", "rows/2.md": "ef"})
    assert read("rows", evaluation_windows, seq_len=9) == ["ab\ncd\n\nef"]


def test_a_folder_with_splits():
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("test", "train")}
    datasets.DatasetDict(splits).save_to_disk("saved")
    write({"files/Train-0.txt": "train", "files/valid_0.txt": "test"})
    for folder in ("saved", "files"):
        assert read(folder) == ["train"]
        assert read(folder, evaluation_windows, seq_len=4) == ["test"]
    assert read("saved", split="test") == read("files", split="validation") == ["test"]
    with pytest.raises(UserError, match="no file with `dev` in its path"):
        read("saved", split="dev")


def test_a_folders_limits(monkeypatch):
    write({f"rows/{n}.txt": "a" for n in range(3)})
    Path("rows/again").symlink_to(".")
    with pytest.raises(UserError, match="over 20 deep, or a link that loops, under again"):
        read("rows")
    monkeypatch.setattr(folders, "MAX_ENTRIES", 2)
    with pytest.raises(UserError, match="holds over 2 files"):
        read("rows")


@given(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=8), st.integers(1, 10**6))
def test_shares_add_up_and_follow_the_weights(weights, total):
    counts = apportion(weights, total)
    assert sum(counts) == total
    exact = [total * weight / sum(weights) for weight in weights]
    assert counts == pytest.approx(exact, abs=1)


def sources(*flags):
    """Return the value of `data` that these flags give."""
    return parse_command(["quantize", "m", "--out", "o", *flags])[1].data


def test_each_source_gives_its_share(caplog):
    assert read(sources(*MIX), samples=4) == ["a1", "a2", "b1", "a3"]
    windows = read(sources(*MIX), evaluation_windows, samples=4, seq_len=3)
    assert windows == ["a1\n", "a2\n", "b1\n", "a3\n"]
    assert len(read(sources(*MIX), samples=8)) == 6
    assert "a.txt has only 4 of the 6" in caplog.text
    with pytest.raises(UserError, match=r"c\.csv would give none of the 1 samples"):
        read(sources(*MIX), samples=1)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("a.txt,weight=0", "`weight` can't be '0': give a positive number"),
        ("[{data: a.txt, weight: '0,5'}]", "`weight` can't be '0,5'"),
        ("[{data: a.txt, wieght: 2}]", "line 1: unknown key `wieght`. Did you mean `weight`"),
        ("{a.txt: 3, wikitext: 1}", "such as {data: NAME, weight: 3}"),
        ("[[a.txt]]", "Each source"),
        ("[]", "from 1 to 1,000"),
    ],
)
def test_a_wrong_mix_names_the_cause(data, words):
    write({"job.yaml": f"data: {data}"})
    with pytest.raises(UserError, match=words):
        sources("--config", "job.yaml")


@pytest.mark.usefixtures("any_text")
def test_a_mix_is_the_same_by_every_way_in(tiny, tmp_path, monkeypatch):
    def tokens(run):
        return stored_calibration(read_run(tmp_path / run), None, []).rows

    listed = [{"data": "a.txt", "weight": 0.75}, {"data": "b, c.csv", "weight": 0.25}]
    job = {"model": str(tiny()), "samples": 4, "seq_len": 16, "column": "said"}
    write({"job.yaml": yaml.safe_dump(job | {"data": listed})})
    command("quantize", tiny(), "--out", "flags", *MIX, *SMALL)
    command("prepare", "--config", "job.yaml", "--out", "yaml")
    in_memory = ["a.txt,weight=3", {"data": [{"said": "b1"}]}]
    distquant.quantize(config=job, data=in_memory, out="python")
    message = refusal("quantize", tiny(), "--out", "flags", *SMALL, "--data", "a.txt", *MIX[2:])
    assert "another calibration" in message
    assert "'weight': 3" in message
    monkeypatch.chdir("yaml")
    command("prepare", "--config", "../flags/config.yaml", "--out", "../again")
    expected = models.tokenizer()(["a1", "a2", "b1", "a3"])["input_ids"]
    assert [tokens(run) for run in ("flags", "yaml", "python", "again")] == [expected] * 4


@pytest.mark.usefixtures("any_text")
def test_a_sweep_calibrates_once_for_each_mix_and_packing(tiny, text_file):
    mix = [{"data": "a.txt", "weight": 3}, str(text_file)]
    config = {
        "model": str(tiny()),
        "samples": 4,
        "seq_len": 16,
        "recipe": "fp8",
        "grid": {"data": ["a.txt", "./a.txt", mix], "pack": [False, True]},
        "eval": {"data": [str(text_file), str(text_file)], "samples": 2, "seq_len": 16},
    }
    write({"sweep.yaml": yaml.safe_dump(config)})
    assert "from 4 calibrations" in command("sweep", "sweep.yaml", "--out", "o", "--dry-run").out
    config["grid"] = {"data": ["a.txt", mix]}
    alone, mixed = distquant.sweep(config, out="o")
    assert mixed["data"] == f"a.txt,weight=3 {text_file},weight=1"
    assert min(alone["kl"], mixed["kl"]) > 0
    assert alone["kl"] != mixed["kl"]
    assert json.loads(Path("o/results.json").read_text()) == [alone, mixed]


def test_a_ray_job_checks_every_path_of_a_mix():
    write({"sweep.yaml": "grid: {data: [wikitext, [/a.txt, {data: b.txt, weight: 2}]]}"})
    for words in ("quantize /m --data /a.txt --data b.txt,weight=2", "sweep sweep.yaml --model /m"):
        with pytest.raises(UserError, match=r"is the relative path b\.txt,"):
            ray_job.check_paths(parse_command([*words.split(), "--out", "/run"])[1])


def test_a_mapping_is_not_taken_for_rows(tiny):
    splits = datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": ["a"]}))
    for data in (splits, splits["train"].to_pandas(), {"a.txt": 3}):
        with pytest.raises(UserError, match="one split or one column"):
            distquant.quantize(tiny(), data=data, out="run")


def test_an_option_needs_one_source_that_takes_it():
    mix = sources("--data", "a.txt", "--data", "b, c.csv")
    assert read(mix, samples=2, column="said") == ["a1", "b1"]
    with pytest.raises(UserError, match=r"--column said can't be honoured, since a\.txt"):
        read(sources("--data", "a.txt,column=said", "--data", "b, c.csv"), column="said")


@pytest.mark.parametrize("data", ["loop", "loop.jsonl", "loop/a.txt", "rows", "loop,weight=2"])
def test_a_link_that_loops_is_named(data, tiny):
    write({"rows/a.txt": "a"})
    for name in ("loop", "loop.jsonl", "rows/b.txt"):
        Path(name).symlink_to(Path(name).name)
    assert "link that loops" in refusal("quantize", tiny(), "--out", "run", "--data", data)
