"""Two nodes in network namespaces, each with its own disk and cache. See two_networks.py."""

import json
import shutil
import socket
import subprocess
import sys

import models
import object_store
import pytest
from helpers import ROOT
from needs import apart
from ring_case import BLOCKS, assert_same_run, quantize, with_one_thread

pytestmark = [pytest.mark.slow, pytest.mark.needs("links", "minio")]


def test_a_slow_link_that_is_cut_changes_no_byte(text_file, tmp_path):
    model = tmp_path / "model"
    weights = models.random_model("llama", num_hidden_layers=2 * BLOCKS)
    weights.save_pretrained(model, max_shard_size="200kB")
    models.tokenizer().save_pretrained(model)
    object_store.minio()  # Install it now, while there is a network.
    (tmp_path / "hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()}\n")
    set_up = (
        ("ip", "link", "set", "lo", "up"),
        ("mount", "--bind", tmp_path / "hosts", "/etc/hosts"),
    )
    job = json.dumps(list(map(str, quantize("MODEL", text_file, "unused"))))
    script = (sys.executable, ROOT / "tests/support/two_networks.py", tmp_path, model, job)
    command = [*apart(*set_up, namespaces=("--net", "--mount")), *script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)

    assert seen["status"] == 0, seen["log"]
    assert "Worker 1:" in seen["log"]
    assert seen["log"].count("Lost a worker during block") == 1
    assert "Resuming at block" in seen["log"]
    # The far node fetched only the shards that it had read.
    assert 0 < len(seen["shards"]) < len(list(model.glob("model-*")))
    with_one_thread(*quantize(model, text_file, tmp_path / "reference"))
    shutil.rmtree(tmp_path / "run/.locks")
    assert_same_run(tmp_path / "run", tmp_path / "reference")
