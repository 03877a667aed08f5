"""Random histories of our commands, and of what users do between them. After each step:

1. No file that the user wrote is gone or changed, unless --overwrite named it.
2. An export that a command vouches for equals that of a fresh run.
3. Every score that is shown equals a fresh score of those files.
4. Exit 0 means done, and there is no traceback.

`DISTQUANT_HISTORIES=100` plays that many, and `DISTQUANT_SEED=1` plays others.
"""

import itertools
import json
import os
import re
import shutil
import sys
from collections import Counter
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from io import StringIO

import fsspec
import matplotlib
import object_store
import pytest
from histories import SIZES, TEXTS, WEIGHTS, Fresh, Place
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from distquant import cli
from distquant.base import remote

HISTORIES = int(os.environ.get("DISTQUANT_HISTORIES", 3))
SEED = int(os.environ.get("DISTQUANT_SEED", 0))
STEPS = 20
TARGETS = ("hf:w8", "hf:int8", "modelopt:fp8")
USERS_NAMES = ("notes.txt", "results.csv", "report.html", "trials/notes.txt", "exports/hf-w8/a.txt")

targets = st.sampled_from(TARGETS)
tests = st.integers(0, TEXTS - 1)
# A killed job leaves different files each time, so no draw may depend on what is there.
picks = st.integers(0, 999)
# Most jobs live. The others are killed just before their nth rename or removal of a file.
deaths = st.sampled_from([None] * 40 + list(range(1, 21)))


def near(value):
    return pytest.approx(value, rel=1e-3, abs=1e-7)


def folder_of(target):
    return f"exports/{target.replace(':', '-')}"


class History(RuleBasedStateMachine):
    def __init__(self, home, root, fresh, jobs, tally):
        super().__init__()
        self.home = home
        self.root = root
        self.fresh = fresh
        self.jobs = jobs
        self.tally = tally
        self.run = root / "run"
        self.sweep = root / "sweep"
        self.out = root / "out"
        self.model = home / "model"
        self.text = home / "text.jsonl"
        self.machines = itertools.count()
        self.files = {}  # These are the user's own files, by their names under the root.
        self.edits = {}  # These are an export's files that the user has changed.
        self.words = {}  # The user has added these lines to each card.
        self.in_mirrors = []  # The user has put these files into a mirror.
        self.calibrated_on = set()  # The run may hold any of these versions of the text.
        self.move_to_another_machine()
        self.retrain(0)
        self.edit_the_text(0)

    # Our commands.

    @initialize(to=targets)
    def begin(self, to):
        self.quantize(to, overwrite=False, gate=None, death=None)

    @rule(to=targets, overwrite=st.booleans(), gate=st.sampled_from([None, 1e-9, 9]), death=deaths)
    def quantize(self, to, overwrite, gate, death):
        flags = ["--data", self.text, *SIZES, "--export", to, "--checkpoint-every", 0, "--json"]
        if gate:
            text = (f"data={self.fresh.test_text(0)}", "samples=4", "seq_len=32")
            flags += ["--max-kl", gate, *(f"--eval={setting}" for setting in text)]
        flags += self.overwriting(f"run/{folder_of(to)}", overwrite)
        status, printed = self.command("quantize", self.model, "--out", self.run, *flags, at=death)
        self.calibrated_on.add(self.text_version)
        if status in (0, 3):
            self.vouched(self.run / folder_of(to), to, {self.text_version})
            assert status == (3 if gate == 1e-9 else 0)
            if gate:
                (export,) = json.loads(printed)["exports"]
                assert export["scores"]["kl"] == near(self.score(self.run / folder_of(to), to, 0))
            if to != "hf:w8":
                self.calibrated_on = {self.text_version}

    @rule(to=targets, elsewhere=st.booleans(), overwrite=st.booleans(), death=deaths)
    def export(self, to, elsewhere, overwrite, death):
        name = "out" if elsewhere else f"run/{folder_of(to)}"
        flags = ["--out", self.out] if elsewhere else []
        flags += self.overwriting(name, overwrite)
        status, _ = self.command("export", self.run, "--to", to, *flags, at=death)
        if status == 0:
            self.vouched(self.root / name, to, self.calibrated_on)

    @rule(pick=picks, test=tests, max_kl=st.sampled_from([1e-9, 9]), death=deaths)
    def evaluate(self, pick, test, max_kl, death):
        exported = [to for to in TARGETS if (self.run / folder_of(to)).names()] or TARGETS
        to = exported[pick % len(exported)]
        flags = ("--recipe", to.replace(":", "-"), "--data", self.fresh.test_text(test), *SIZES)
        status, printed = self.command(
            "eval", self.run, *flags, "--max-kl", max_kl, "--json", at=death
        )
        if status in (0, 3):
            assert status == (3 if max_kl == 1e-9 else 0)
            assert json.loads(printed)["kl"] == near(self.score(self.run / folder_of(to), to, test))

    @rule()
    def verify(self):
        if self.command("verify", self.run)[0] == 0:
            for to in TARGETS:
                if (self.run / folder_of(to)).names():
                    self.vouched(self.run / folder_of(to), to, self.calibrated_on)

    @rule(death=deaths)
    def report(self, death):
        if self.command("report", self.run, at=death)[0] == 0:
            assert (self.run / "report.html").read()
            cases = itertools.product(self.calibrated_on, TARGETS, range(TEXTS))
            possible = [near(self.fresh.score(self.weights, *case)["kl"]) for case in cases]
            for row in json.loads((self.run / "results.json").read()):
                assert row["kl"] is None or row.get("outdated") or row["kl"] in possible

    @rule(to=targets, test=tests, overwrite=st.booleans(), death=deaths)
    def sweep_and_export(self, to, test, overwrite, death):
        config = self.home / "sweep.yaml"
        text = {"data": str(self.fresh.test_text(test)), "samples": 4, "seq_len": 32}
        config.write_text(json.dumps({"grid": {"export": [to]}, "eval": text}))
        flags = ["--model", self.model, "--data", self.text, *SIZES, "--out", self.sweep]
        flags += ["--overwrite"] if overwrite else []
        if self.command("sweep", config, *flags, at=death)[0] != 0:
            return
        kl = near(self.fresh.score(self.weights, self.text_version, to, test)["kl"])
        rows = json.loads((self.sweep / "results.json").read())
        cases = itertools.product(TARGETS, range(TEXTS))
        scores = [self.fresh.score(self.weights, self.text_version, *case) for case in cases]
        current = [near(score["kl"]) for score in scores]
        rows = [row for row in rows if row["kl"] and not row.get("outdated")]
        assert all(row["kl"] in current for row in rows)
        trial = next(row["trial"] for row in rows if row["kl"] == kl)
        flags = ["--trial", trial, "--to", to.partition(":")[0], "--out", self.out]
        if self.command("export", self.sweep, *flags, *self.overwriting("out", overwrite))[0] == 0:
            self.vouched(self.out, to, {self.text_version})

    # What users do.

    @rule(weights=st.integers(0, WEIGHTS - 1))
    def retrain(self, weights):
        self.weights = weights
        fresh = self.fresh.model(weights)
        shutil.copytree(fresh, self.model, dirs_exist_ok=True, copy_function=shutil.copyfile)

    @rule(version=st.integers(0, TEXTS - 1))
    def edit_the_text(self, version):
        self.text_version = version
        shutil.copyfile(self.fresh.text(version), self.text)

    @rule(pick=picks)
    def edit_a_card(self, pick):
        for name in self.one_of("README.md$", pick):
            words = f"My note {sum(map(len, self.words.values()))}."
            (self.root / name).write((self.root / name).read() + f"\n{words}\n".encode())
            self.words.setdefault(name, []).append(words)

    @rule(pick=picks)
    def edit_an_export(self, pick):
        for name in self.one_of("(exports/.*|out)/generation_config.json$", pick):
            self.edits[name] = b'{"temperature": 0.7}'
            (self.root / name).write(self.edits[name])

    @rule(place=st.sampled_from(["run", "sweep", "out"]), name=st.sampled_from(USERS_NAMES))
    def add_or_take_back_a_file(self, place, name):
        name = f"{place}/{name}"
        if self.files.pop(name, None):
            (self.root / name).remove()
        elif (self.root / place).names():
            self.files[name] = f"The only copy of {name}".encode()
            (self.root / name).write(self.files[name])

    @rule(pick=picks, remove=st.booleans())
    def damage_a_file(self, pick, remove):
        for name in self.one_of(r"(safetensors|run\.json|distquant\.json|trials/.*json)$", pick):
            file = self.root / name
            if remove:
                file.remove()
            else:
                file.write(file.read()[:-9])

    @rule()
    def move_to_another_machine(self):
        os.environ["XDG_CACHE_HOME"] = str(self.home / f"machine-{next(self.machines)}")

    @rule()
    def work_in_the_mirror(self):
        folder = remote.local_folder(self.run.address)
        if folder.name == "mirror" and (folder / "run.json").exists():
            self.in_mirrors.append(f"mine-{len(self.in_mirrors)}.txt")
            (folder / self.in_mirrors[-1]).write_text("mine")

    # What must hold.

    @invariant()
    def the_users_files_are_as_they_left_them(self):
        self.tally["steps"] += 1
        for name, content in (self.files | self.edits).items():
            assert (self.root / name).read() == content, name
        for name, added in self.words.items():
            card = (self.root / name).read().decode()
            assert all(words in card for words in added), name
        for name in self.in_mirrors:
            assert any(self.home.rglob(name)), name

    @invariant()
    def a_card_shows_only_scores_of_the_files_beside_it(self):
        for name in (name for name in self.root.names() if name.endswith("/README.md")):
            rows = re.findall(r"(?m)^\|.*\d\.\d{3}.*", (self.root / name).read().decode())
            if not rows:
                continue
            copy = (self.root / name.removesuffix("/README.md")).copy_to(self.home / "copy")
            if len(list(copy.iterdir())) == 1:
                continue
            scores = []
            for to, test in itertools.product(TARGETS, range(TEXTS)):
                for weights, text in self.fresh.origins(copy, to):
                    scores.append(self.fresh.score(weights, text, to, test))
            if not scores:  # The user has changed the export.
                continue
            for row in rows:
                shown = [float(number) for number in re.findall(r"\d+\.\d+", row)]
                perplexities = (pytest.approx(score["perplexity"], abs=2e-3) for score in scores)
                assert any(perplexity in shown for perplexity in perplexities), (name, row)
                self.tally["scores on cards"] += 1

    def teardown(self):
        """Whatever has happened, a user who takes their files away can start again."""
        if sys.exception():  # A step has failed, or hypothesis has given this history up.
            return
        for name in self.files:
            (self.root / name).remove()
        done = self.tally["quantize", 0]
        self.quantize("hf:int8", overwrite=True, gate=None, death=None)
        assert self.tally["quantize", 0] == done + 1
        print("So far:", dict(self.tally))

    def command(self, *words, at=None):
        """Run a command, killing it at its nth rename or removal if `at` gives one.

        Return its exit status, which is negative if it was killed, and what it printed.
        """
        words = list(map(str, words))
        if at is None:
            with redirect_stdout(StringIO()) as stdout, redirect_stderr(StringIO()) as stderr:
                status = cli.main(words)
            out = stdout.getvalue()
            err = stderr.getvalue()
        else:
            variables = {k: v for k, v in os.environ.items() if re.match("AWS_|XDG_|MPL", k)}
            job = self.jobs.killed(*words, before=r"os\.(rename|remove)", nth=at, **variables)
            status = job.status
            out = job.out
            err = job.err
            self.let_its_locks_lapse()
        print(f"distquant {' '.join(words)} -> {status}", err.splitlines()[-1:])
        self.tally[words[0], status] += 1
        assert status in (0, 2, 3, -9) and "Traceback" not in err, err
        assert status != 2 or "distquant: error: " in err
        return status, out

    def let_its_locks_lapse(self):
        """Release a killed job's locks, which the next job would take a minute to find dead."""
        for key in self.root.storage.find(self.root.address):
            if "/.locks/" in key:
                self.root.storage.pipe_file(key, b'{"held": false}')

    def overwriting(self, name, overwrite):
        """Return the flag if it is asked for, and then forget the user's edits of that export."""
        if not overwrite:
            return []
        self.edits = {k: v for k, v in self.edits.items() if not k.startswith(f"{name}/")}
        return ["--overwrite"]

    def one_of(self, pattern, pick):
        names = [name for name in self.root.names() if re.search(pattern, name)]
        return [names[pick % len(names)]] if names else []

    def copy_of(self, export):
        """Copy an export here, without the files that the user has added to it."""
        copy = export.copy_to(self.home / "copy")
        for name in (*USERS_NAMES, "a.txt"):
            (copy / name).unlink(missing_ok=True)
        return copy

    def vouched(self, export, to, texts):
        """Check that an export equals a fresh one of today's weights and one of these texts."""
        origins = self.fresh.origins(self.copy_of(export), to)
        assert {(self.weights, text) for text in texts}.intersection(origins), export.address
        assert (export / "distquant.json").read()
        self.tally["exports compared"] += 1

    def score(self, export, to, test):
        (weights, text), *_ = self.fresh.origins(self.copy_of(export), to)
        assert weights == self.weights
        self.tally["scores printed"] += 1
        return self.fresh.score(weights, text, to, test)["kl"]


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    return Fresh(tmp_path_factory.mktemp("fresh"))


@pytest.fixture
def storage(request, tmp_path, monkeypatch):
    """Yield the address under which the histories' runs lie."""
    monkeypatch.setenv("MPLCONFIGDIR", matplotlib.get_cachedir())  # This saves listing the fonts.
    monkeypatch.setenv("XDG_CACHE_HOME", "")  # It is then restored afterwards.
    with ExitStack() as stack:
        if request.param == "folder":
            yield tmp_path / "storage"
            return
        for name, value in stack.enter_context(object_store.serving(tmp_path)).items():
            monkeypatch.setenv(name, value)
        stack.callback(fsspec.get_filesystem_class("s3").clear_instance_cache)
        yield f"s3://{object_store.BUCKET}"


@pytest.mark.slow
@pytest.mark.parametrize(
    "storage", ["folder", pytest.param("s3", marks=pytest.mark.needs("minio"))], indirect=True
)
def test_any_history_keeps_our_promises(storage, fresh, jobs, tmp_path):
    numbers = itertools.count()
    tally = Counter()

    @seed(SEED)
    def history():
        name = f"history-{next(numbers)}"
        (tmp_path / name).mkdir()
        return History(tmp_path / name, Place(f"{storage}/{name}"), fresh, jobs, tally)

    limits = settings(
        max_examples=HISTORIES,
        stateful_step_count=STEPS,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(history, settings=limits)
    assert tally["exports compared"] > HISTORIES
