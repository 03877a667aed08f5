"""The ring on a private Ray, and in one process."""

import os
import signal
from unittest.mock import Mock, patch

import psutil
import pytest
from helpers import distquant
from ring_case import BLOCKS, assert_same_run, evaluate, quantize, snapshot_dropped

from distquant.config import WorkerOptions
from distquant.engine import memory
from distquant.engine.hidden import StatesMessage
from distquant.engine.job import EMBEDDING
from distquant.engine.jobs.quantization import QuantizationJob
from distquant.engine.pool import LocalPool, Supervisor
from distquant.engine.ring import run_ring
from distquant.errors import UserError, WorkerLost
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.quant.batches import TokenCounts, make_batches


@pytest.fixture(scope="module")
def command(tiny, text_file):
    return lambda out, *flags: quantize(tiny(num_hidden_layers=BLOCKS), text_file, out, *flags)


@pytest.fixture(scope="module")
def reference(jobs, command, tmp_path_factory):
    """The run that one worker makes, without Ray."""
    folder = tmp_path_factory.mktemp("reference")
    assert "in this process" in jobs.run(*command(folder, "--workers", 1)).err
    return folder


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_three_workers_give_the_bytes_of_one(jobs, command, reference, tmp_path):
    job = jobs.run(*command(tmp_path, "--workers", 3, "--span", 2))
    pids = {pid for _, pid, _ in job.workers}
    assert len(pids) == 3
    assert job.err.count("threads: 1") == 3
    assert_same_run(tmp_path, reference)
    assert not any(map(is_running, pids))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "message"),
    [
        (snapshot_dropped(0), "Resuming at block"),
        (r"os\.mkdir .*exports/\.hf", "Lost a worker during the writing of"),
    ],
    ids=["calibrating", "exporting"],
)
def test_a_killed_worker_is_replaced(jobs, warm, command, reference, tmp_path, before, message):
    with jobs.held(*command(tmp_path, "--workers", 2), before=before, **warm) as job:
        _, second_pid, _ = job.workers[1]
        os.kill(second_pid, signal.SIGKILL)
        # A killed worker may leave a half-written file.
        (tmp_path / f"calibration/.block-0002.safetensors.{'0' * 32}.partial").touch()
        job.finish()
    assert len(job.workers) == 4
    assert job.err.count("Lost a worker") == 1
    assert message in job.err
    assert_same_run(tmp_path, reference)


@pytest.mark.parametrize("steps", [(), (0, 1), (0, 2), (0, 1, 1, 2), (0, 2, 1)])
def test_a_stage_must_see_each_micro_batch_once(tiny, tmp_path, steps):
    class UnreliablePool(LocalPool):
        """A pool whose worker gets the micro-batches in `steps`, whichever were sent."""

        def call(self, worker, method, *args):
            if method == "step":
                return None
            if method == "finish":
                for number in steps:
                    super().call(worker, "step", number, None)
            return super().call(worker, method, *args)

    job = QuantizationJob({}, make_batches([[1, 2, 3]] * 3, 1))
    source = open_source(locate(str(tiny())))
    pool = UnreliablePool(WorkerOptions(), 0)
    needs = memory.estimate_needs(source, [], TokenCounts())
    with pytest.raises(WorkerLost, match="micro-batches went missing"):
        list(run_ring(pool, job, source, tmp_path, [EMBEDDING], "Calibrating", needs))


def test_only_a_fault_that_repeats_stops_the_job():
    def attempt(starts, outcomes):
        """Each start of a pool, and each try at the work, gives or raises the next of these."""
        with patch.object(Supervisor, "_start_pool", side_effect=starts):
            return Supervisor(WorkerOptions(), 3).attempt(Mock(side_effect=outcomes))

    pool = Mock()
    failed_start = WorkerLost("its node has gone")
    deaths_at_new_places = [WorkerLost("killed", f"block {index}") for index in range(4)]
    assert attempt([pool, *[failed_start, pool] * 4], [*deaths_at_new_places, "done"]) == "done"

    with pytest.raises(UserError, match="3 times during start-up"):
        attempt([failed_start] * 3, [])
    with pytest.raises(UserError, match="3 times during block 1"):
        attempt([pool] * 3, [WorkerLost("killed", "block 1")] * 3)


def test_hidden_states_on_disk_give_the_same_bytes(tiny, text_file, tmp_path, monkeypatch):
    spilled_sizes = []

    def quantize_and_score(out):
        distquant(*quantize(tiny(), text_file, out))
        return distquant(*evaluate(out, text_file)).out

    def open_spilled(message, copier, original=StatesMessage.open):
        spilled_sizes.extend(tensor.data.stat().st_size for tensor in message.tensors.values())
        return original(message, copier)

    scores = quantize_and_score(tmp_path / "memory")
    monkeypatch.setattr(memory, "HIDDEN_SHARE", 0)
    monkeypatch.setattr(StatesMessage, "open", open_spilled)
    assert quantize_and_score(tmp_path / "disk") == scores
    assert spilled_sizes
    assert_same_run(tmp_path / "disk", tmp_path / "memory")
