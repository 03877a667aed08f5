import json
import shutil
import tarfile

import pytest
from filelock import FileLock
from write_release import HERE, PLACE


def pytest_generate_tests(metafunc):
    """A test runs on every release, unless it names its own."""
    marks = metafunc.definition.iter_markers("parametrize")
    if "release" in metafunc.fixturenames and not any("release" in m.args[0] for m in marks):
        commits = sorted(path.name.split(".")[0] for path in HERE.glob("*.tar.xz"))
        metafunc.parametrize("release", commits, indirect=True)


@pytest.fixture
def release(request, monkeypatch):
    """What a released commit wrote, unpacked in the working folder. Gives its commands."""
    with FileLock(f"{PLACE}.lock", mode=0o666):
        shutil.rmtree(PLACE, ignore_errors=True)
        with tarfile.open(HERE / f"{request.param}.tar.xz") as archive:
            archive.extractall(PLACE, filter="data")
        monkeypatch.chdir(PLACE)
        commands = json.loads((PLACE / "commands.json").read_text())
        yield {name: command.split() for name, command in commands.items()}
        shutil.rmtree(PLACE)
