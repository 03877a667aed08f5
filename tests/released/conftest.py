import json
import shutil
import tarfile

import pytest
from filelock import FileLock
from write_release import HERE, PLACE


def pytest_generate_tests(metafunc):
    """Run a test on every release's archive, unless the test names its releases itself."""
    marks = metafunc.definition.iter_markers("parametrize")
    names_its_releases = any("release" in mark.args[0] for mark in marks)
    if "release" in metafunc.fixturenames and not names_its_releases:
        commits = sorted(path.name.split(".")[0] for path in HERE.glob("*.tar.xz"))
        metafunc.parametrize("release", commits, indirect=True)


@pytest.fixture
def release(request, monkeypatch):
    """Unpack a release's archive as the working folder, and yield the commands that made it."""
    with FileLock(f"{PLACE}.lock", mode=0o666):
        shutil.rmtree(PLACE, ignore_errors=True)
        with tarfile.open(HERE / f"{request.param}.tar.xz") as archive:
            archive.extractall(PLACE, filter="data")
        monkeypatch.chdir(PLACE)
        commands = json.loads((PLACE / "commands.json").read_text())
        yield {name: command.split() for name, command in commands.items()}
        shutil.rmtree(PLACE)
