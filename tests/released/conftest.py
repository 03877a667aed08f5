import json
import shutil
import tarfile

import pytest
from filelock import FileLock
from write_release import HERE, PLACE


@pytest.fixture(params=sorted(HERE.glob("*.tar.xz")), ids=lambda path: path.name.split(".")[0])
def release(request, monkeypatch):
    """What a released commit wrote, unpacked in the working folder. Gives its commands."""
    with FileLock(f"{PLACE}.lock", mode=0o666):
        shutil.rmtree(PLACE, ignore_errors=True)
        with tarfile.open(request.param) as archive:
            archive.extractall(PLACE, filter="data")
        monkeypatch.chdir(PLACE)
        commands = json.loads((PLACE / "commands.json").read_text())
        yield {name: command.split() for name, command in commands.items()}
        shutil.rmtree(PLACE)
