"""Hub data sets are read through the real `datasets`, from a stand-in for the hub on loopback."""

import json
import os
import re
import socket
import subprocess
import sys

import datasets
import pytest
from byte_tokens import byte_tokenizer, decoded, evaluation_windows
from helpers import distquant
from hub_standin import card, made_up, named_repositories, parquet, point_at, serve, wikitext_rows
from huggingface_hub import constants

from distquant.config import DataOptions
from distquant.config.arguments import parse_command
from distquant.data import calibration_rows
from distquant.errors import UserError

REPOSITORIES = {"cnn_dailymail": "abisee/cnn_dailymail", "pileval": "mit-han-lab/pile-val-backup"}
OTHERS = {
    "some/reviews": {"train.csv": b"stars,Review\n5,Very good\n1,Very bad\n"},
    "some/languages": {
        "README.md": card({"de": ["train"], "fr": ["train", "validation"]}),
        "de/train-0.parquet": parquet(content=["Hallo"]),
        "fr/train-0.parquet": parquet(content=["Bonjour"]),
        "fr/validation-0.parquet": parquet(content=["Salut"]),
    },
    "some/chat": {"train.jsonl": b'{"messages": [{"role": "user", "content": "Hi"}]}\n'},
    "some/shards": {f"data/train-0000{n}-of-00002.parquet": parquet(text=[str(n)]) for n in (0, 1)},
    "some/large": {"train.parquet": parquet(text=made_up("large", 5000, 500))},
    "some/empty": {"README.md": b"Nothing yet.\n"},
    "some/blank": {"train.parquet": parquet(text=["", " "])},
    "some/damaged": {"train.parquet": parquet(text=["Hello"])[:-20]},
    "some/script": {"README.md": b"Old.\n", "script.py": b"raise SystemExit\n"},
    "some/gated": {"README.md": b"Ask first.\n", "train.parquet": parquet(text=["Hello"])},
}


def read(data, **options):
    """Return the texts that calibration reads from a source."""
    options = DataOptions(data=data, seq_len=10_000, **options)
    return decoded(calibration_rows(options, byte_tokenizer))


@pytest.fixture(scope="module")
def server():
    with serve(named_repositories() | OTHERS) as hub:
        hub.gated.add("some/gated")
        yield hub


@pytest.fixture(scope="module")
def large_server():
    with serve(named_repositories(large=True)) as hub:
        yield hub


@pytest.fixture
def hub(request, monkeypatch, tmp_path):
    """Point the libraries at the stand-in. A look-up of any other host fails the test."""
    server = request.getfixturevalue(getattr(request, "param", "server"))
    other_hosts = []
    look_up = socket.getaddrinfo

    def loopback_only(host, *rest, **more):
        if host != "127.0.0.1":
            other_hosts.append(host)
            raise socket.gaierror(host)
        return look_up(host, *rest, **more)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    point_at(server.url, monkeypatch, tmp_path)
    server.sent.clear()
    yield server
    assert not other_hosts


@pytest.mark.parametrize(
    ("hub", "name", "label", "size"),
    [
        ("server", "some/large", "large", 500),
        pytest.param(
            "large_server", "cnn_dailymail", "3.0.0 train 0", 1000, marks=pytest.mark.slow
        ),
        pytest.param("large_server", "pileval", "pile", 1000, marks=pytest.mark.slow),
    ],
    indirect=["hub"],
)
def test_512_rows_cost_part_of_one_file(hub, name, label, size, capfd):
    assert read(name) == made_up(label, 512, size)
    repo = REPOSITORIES.get(name, name)
    largest = max(map(len, hub.repositories[repo].values()))
    assert 0 < hub.sent[repo] < largest / 2
    assert capfd.readouterr().err == ""


def test_wikitext_calibrates_on_train_and_evaluates_on_test(hub):
    assert read("WikiText", samples=3) == wikitext_rows("wikitext-2-raw-v1", "train")[1:6:2]
    windows = evaluation_windows(
        DataOptions(data="wikitext", samples=2, seq_len=300), byte_tokenizer
    )
    text = "\n\n".join(wikitext_rows("wikitext-2-raw-v1", "test"))
    assert decoded(windows) == [text[:300], text[300:600]]


def test_split_configuration_and_column_can_be_chosen(hub):
    chosen = {"split": "Test", "data_config": "1.0.0", "samples": 2}
    assert read("cnn_dailymail", **chosen) == made_up("1.0.0 test 0", 2)
    assert read("abisee/cnn_dailymail", column="Highlights", samples=1) == ["In brief."]


def test_any_data_set(hub):
    assert read("some/reviews") == ["Very good", "Very bad"]
    assert read("some/shards") == ["0", "1"]
    assert read("hf://datasets/some/languages", data_config="fr") == ["Bonjour"]
    options = DataOptions(data="some/languages", data_config="fr", seq_len=5)
    assert evaluation_windows(options, byte_tokenizer) == [list(b"Salut")]


def test_each_source_of_a_mix_has_its_own_settings(hub):
    typed = ["some/languages,data-config=fr,split=validation", "wikitext,weight=2", "some/reviews"]
    config = parse_command(["eval", "run", *(f"--data={source}" for source in typed)])[1]
    wiki = wikitext_rows("wikitext-2-raw-v1", "train")
    assert read(config.data, samples=4) == [wiki[1], "Salut", "Very good", wiki[3]]


@pytest.mark.usefixtures("any_text")
def test_a_prepared_mix_needs_the_hub_no_more(hub, tiny, tmp_path):
    job = (tiny(), "--out", tmp_path / "run", "--samples", 4, "--seq-len", 16, "--pack")
    mix = ("--data", "wikitext,weight=3", "--data", "some/reviews")
    distquant("prepare", *job, *mix)
    hub.sent.clear()
    assert "4 samples, 64 tokens" in distquant("quantize", *job, *mix).out
    assert not hub.sent


def test_a_name_that_is_a_folder_too_is_refused_with_both_spellings(hub, tmp_path, monkeypatch):
    for folder in ("wikitext", "Salesforce/wikitext"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "wikitext/a.txt").write_text("mine")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError) as refused:
        read("wikitext")
    local, remote = re.findall(r"--data (\S+)", str(refused.value))
    assert read(local) == ["mine"]
    assert read(remote, samples=1) == [wikitext_rows("wikitext-2-raw-v1", "train")[1]]


@pytest.fixture
def waits(monkeypatch):
    """Record the length of each sleep, instead of sleeping."""
    seconds = []
    monkeypatch.setattr("time.sleep", seconds.append)
    return seconds


@pytest.mark.parametrize(
    ("name", "label", "answer", "wait"),
    [
        ("cnn_dailymail", "3.0.0 train 0", (429, {"Retry-After": "7"}), 7),
        ("some/large", "large", (429, {"RateLimit": '"api";r=0;t=55'}), 55),
        ("pileval", "pile", (503, {}), 1),
    ],
)
def test_every_request_is_retried_and_the_wait_shown(
    hub, name, label, answer, wait, waits, monkeypatch, caplog
):
    seen = set()

    def busy_at_first(*request):
        if request not in seen:
            seen.add(request)
            return answer

    monkeypatch.setattr(hub, "busy", busy_at_first)
    assert read(name, samples=1)[0].startswith(f"{label} 0 ")
    assert len(seen) > 3
    assert waits == [wait] * len(seen)
    assert caplog.text.count(f"Retrying in {wait} s") == len(seen)


@pytest.mark.parametrize("where", ["", "README", ".parquet"])
@pytest.mark.parametrize(
    ("headers", "expected", "message"),
    [({}, [1, 2, 4, 8, 16], "6 times"), ({"Retry-After": "3600"}, [], "wait 3600 s")],
)
def test_a_hub_that_stays_busy_is_named(hub, where, headers, expected, message, waits, monkeypatch):
    monkeypatch.setattr(hub, "busy", lambda _, path: (503, headers) if where in path else None)
    with pytest.raises(UserError, match=f"^The hub answered 503.*{message}.*--data FILE"):
        read("wikitext")
    assert waits == expected


def test_the_librarys_own_wait_is_shown(hub, waits, monkeypatch, caplog):
    dropped = []

    def drop_once(method, path):
        if method == "GET" and path.endswith(".parquet") and not dropped:
            dropped.append(path)
            raise ConnectionResetError

    monkeypatch.setattr(hub, "busy", drop_once)
    assert read("some/shards") == ["0", "1"]
    assert waits == [1]
    assert "The connection to the hub broke. Retrying in 1 s" in caplog.text


def test_the_library_is_left_as_it_was(hub):
    def settings():
        return datasets.is_progress_bar_enabled(), datasets.logging.get_verbosity()

    before = settings()
    read("some/shards", samples=1)
    assert settings() == before


def test_downloads_go_to_the_cache_dir(hub, tmp_path):
    read("wikitext", samples=1, cache_dir=str(tmp_path / "mine"))
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("wikitext", {"split": "dev"}, "no split `dev`.*--split.*test, train, validation"),
        ("wikitext", {"data_config": "2"}, "no configuration `2`.*--data-config.*wikitext-2-v1"),
        ("wikitext", {"column": "article"}, "no column `article`.*--column.*`text`"),
        ("some/languages", {}, "several configurations.*--data-config.*de, fr"),
        ("some/missing", {}, "neither a file nor a data set.*spelling"),
        ("some/chat", {}, "row 1 is a chat.*no chat template"),
        ("some/empty", {}, "no data files"),
        ("some/blank", {}, "has no text"),
        ("some/damaged", {}, "Can't read.*Parquet.*--data FILE"),
        ("some/script", {}, "scripts are no longer supported.*--data FILE"),
        ("some/gated", {}, "gated.*hf auth login"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(hub, data, options, message):
    with pytest.raises(UserError, match=message):
        read(data, **options)


def test_evaluation_never_falls_back_on_training_text(hub):
    with pytest.raises(UserError, match=r"no split `test` or `validation`.*--split.*train"):
        evaluation_windows(DataOptions(data="some/reviews"), byte_tokenizer)


@pytest.mark.parametrize("offline", [False, True])
def test_an_unreachable_hub_is_named_without_retrying(monkeypatch, tmp_path, offline, waits):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        point_at(f"http://127.0.0.1:{refusing.getsockname()[1]}", monkeypatch, tmp_path)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        with pytest.raises(UserError, match=r"Can't reach.*cnn_dailymail.*--data FILE"):
            read("cnn_dailymail")
    assert not waits


@pytest.mark.slow
def test_a_process_that_abandons_parquet_streams_exits_cleanly_and_silently(large_server, tmp_path):
    file = tmp_path / "rows.parquet"
    file.write_bytes(parquet(text=made_up("local", 5000)))
    script = """
import sys
from distquant.config import DataOptions
from distquant.data import Texts, calibration_rows

def byte_tokenizer(text, **_):
    return {"input_ids": list(text.encode())}

calibration_rows(DataOptions(data=Texts.of(["In hand"]), samples=1), byte_tokenizer)
for data in (sys.argv[1], "cnn_dailymail"):
    assert "datasets" not in sys.modules
    print(calibration_rows(DataOptions(data=data, samples=1, seq_len=5), byte_tokenizer))
"""
    done = subprocess.run(
        [sys.executable, "-c", script, file],
        env=os.environ | large_server.environment(tmp_path),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode, done.stderr) == (0, "")
    printed = [decoded(json.loads(line)) for line in done.stdout.splitlines()]
    assert printed == [["local"], ["3.0.0"]]
