"""What a user does on a two-node Slurm cluster, and what they see. Run inside `slurm-up.sh run`.

`slurm_jobs.py FOLDER MODEL FLAG...` prints its observations as JSON, for test_slurm_cluster.py.
The cluster has its own process namespace, so every process seen here belongs to it.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from warm_workers import warm_workers

SBATCH_FILES = Path(__file__).parents[2] / "slurm"
SUBMIT = [sys.executable, "-m", "distquant", "submit", "slurm"]
AWKWARD = """it's "$(touch pwned)" `touch pwned` %j 100% #1"""
AWKWARD_RUN = f"{AWKWARD}\n#SBATCH --hold\\"
SMALL = ["--cpus-per-task=2", "--mem=4G", "--time=60"]
# To Ray, any address but 127.0.0.1 is a real network's.
INTERFACE = "lo:dq"
INTERFACE_IP = "127.0.0.11"
GPUS_PER_NODE = 4
ENDED = ("COMPLETED", "FAILED", "CANCELLED")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def until(condition, what, seconds=300):
    """Wait until `condition` returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while True:
        outcome = condition()
        if outcome:
            return outcome
        assert time.monotonic() < deadline, f"never happened: {what}"
        time.sleep(0.05)


class Job:
    """A job in Slurm's queue. Its `waiter` is the `distquant submit --wait` process, if any."""

    def __init__(self, number, log=None, waiter=None):
        self.id = number
        self.waiter = waiter
        self.file = Path(log or f"distquant-{number}.log")

    @property
    def log(self):
        return self.file.read_text() if self.file.exists() else ""

    def field(self, name):
        return run("squeue", "-h", "-tall", "-j", self.id, "-O", f"{name}:1000")

    def wait_for_log(self, text, times=1):
        """Wait until the log holds `text` this many times. Fail if the job ends without it."""

        def said():
            ended = self.field("State") in ENDED
            assert not ended or self.log.count(text) >= times, f"no {text!r} in:\n{self.log}"
            return self.log.count(text) >= times

        until(said, text)

    def process(self, words, node="n1"):
        """Wait for the job's process on `node` whose command line holds `words`, and return it."""

        def find():
            for process in psutil.process_iter(["environ", "cmdline"]):
                variables = process.info["environ"] or {}
                place = variables.get("SLURM_JOB_ID"), variables.get("SLURMD_NODENAME")
                if place == (self.id, node) and words in " ".join(process.info["cmdline"] or []):
                    return process

        return until(find, f"{words} in job {self.id}")

    def driver(self):
        return self.process(" -m distquant ")

    def end(self):
        """Wait for the job's end. Return its state and log, and the outcome of its waiter."""
        seen = {}
        if self.waiter:
            _, seen["err"] = self.waiter.communicate(timeout=300)
            seen["exit"] = self.waiter.returncode
        until(lambda: self.field("State") in ENDED, "the end")
        fields = {name: self.field(name) for name in ("State", "RestartCnt", "Comment")}
        return seen | fields | {"log": self.log}


def submit(*arguments, log=None, sizes=(*SMALL, "--no-check"), **options):
    """Submit a job through distquant. In `log`, {} stands for the job's id."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    waiter = subprocess.Popen([*SUBMIT, "--wait", *sizes, *arguments], **pipes, **options)
    number = waiter.stdout.readline().strip()
    assert number, waiter.stderr.read()
    return Job(number, log.format(number) if log else None, waiter)


def sbatch(file, *arguments, **options):
    """Submit one of the scripts in slurm/ by hand."""
    flags = ["--parsable", "--nodes=2", "--gpus-per-node=1", *SMALL]
    return Job(run("sbatch", *flags, SBATCH_FILES / file, *arguments, **options))


def printed_scripts():
    """Give scripts from --print to sbatch's own parser, in folders with awkward names."""
    jobs = {}
    for name in (AWKWARD, "back\\slash %j", "line\nbreak"):
        folder = Path("printed", name)
        folder.mkdir(parents=True)
        flags = ["--print", f"--sbatch-arg=--comment={AWKWARD}\\", "--setup=pwd; exit"]
        script = run(*SUBMIT, *flags, "--", "inspect", "x", cwd=folder)
        jobs[name] = Job(run("sbatch", "--parsable", input=script, cwd=folder))

    seen = {}
    for name, job in jobs.items():
        seen[name] = job.end()
        files = Path("printed", name).iterdir()
        seen[name]["files"] = {file.name: file.read_text() for file in files}
    return seen


def side_by_side(*jobs):
    """Look at jobs that run on the same nodes at once, when their Rays are up."""
    for job in jobs:
        job.wait_for_log("Ray at", 2)
    return {
        "tokens": [job.driver().environ()["RAY_AUTH_TOKEN"] for job in jobs],
        "addresses": [job.driver().environ()["DISTQUANT_RAY"] for job in jobs],
        "places": [[job.field("State"), job.field("NodeList")] for job in jobs],
        "command_lines": [" ".join(p.info["cmdline"]) for p in psutil.process_iter(["cmdline"])],
    }


def without_progress(run_folder):
    """Give the early warning to a job that has saved nothing."""
    job = submit("--", "eval", run_folder)
    job.wait_for_log("start 1")
    run("scancel", "--batch", "--signal=USR1", job.id)
    return job.end()


def cancelled(run_folder):
    job = sbatch("command.sbatch", "eval", run_folder)
    job.wait_for_log("Ray at", 2)
    job.driver()
    run("scancel", job.id)
    return job.end()


def losing_ray(run_folder):
    """Kill Ray on a job's second node, and then its head."""
    job = submit("--nodes=2", "--", "eval", run_folder)
    job.driver().suspend()
    job.process("--raylet_socket_name", "n2").kill()
    job.wait_for_log("n2: Ray's raylet died")
    job.process("/gcs_server ").kill()
    return job.end()


def preempted_with_grace(run_folder):
    """Preempt a job that has a grace time. Slurm then signals its steps, and not its script."""
    run("scontrol", "create", "PartitionName=low", "Nodes=n1", "PriorityTier=0", "GraceTime=600")
    rest = f"--gpus-per-node={GPUS_PER_NODE - 1}"
    job = submit("--partition=low", rest, "--", "eval", run_folder)
    job.wait_for_log("Ray at")
    job.driver().suspend()
    rival = run("sbatch", "--parsable", "-wn1", *SMALL, rest, "--wrap=sleep 600")
    until(lambda: job.field("State") in ("PENDING", "FAILED"), "the requeue")
    run("scancel", job.id, rival)
    return job.end()


def hold(job, manifest):
    """Suspend a job's command once it has taken a new snapshot, and give that one's block."""

    def snapshot():
        if not manifest.exists():
            return 0
        return json.loads(manifest.read_text())["snapshot"] or 0

    driver = job.driver()
    earlier = snapshot()
    until(lambda: snapshot() > earlier or not driver.is_running(), "a snapshot")
    driver.suspend()
    return snapshot()


def beside_a_held_job(finished_run):
    """Run the short scenarios, while the long job is suspended."""
    wrong = submit("--nodes=2", "--interface=ib9", "--log=100%j.log", "--", "eval", finished_run)
    wrong.file = Path("100%j.log")
    return {
        "no_progress": without_progress(finished_run),
        "cancelled": cancelled(finished_run),
        "ray_lost": losing_ray(finished_run),
        "interface": wrong.end(),
        "grace": preempted_with_grace(finished_run),
    }


def sweep(model, text, env):
    sizes = {"data": text, "samples": 4, "seq_len": 48}
    config = {"model": model, **sizes, "grid": {"recipe": ["fp8", "w8"]}, "eval": sizes}
    Path("sweep.yaml").write_text(json.dumps(config))
    # As from inside another job, and with the CPUs and memory left to distquant.
    env = env | {"SLURM_JOB_ID": "999", "SLURM_MEM_PER_CPU": "1", "SLURM_CPU_BIND": "mask_cpu:0x0"}
    command = ("--nodes=2", "--gpus-per-node=1", "--", "sweep", "sweep.yaml", "--out", "sweep")
    return submit(*command, sizes=["--time=60"], env=env).end()


def study_with_a_killed_task(env):
    """Run a sweep as an array of two tasks. Kill the second, and requeue it."""
    flags = [*SMALL, "--no-check", "--array=2", "--", "sweep", "../study.yaml", "--out", "study"]
    array = run(*SUBMIT, *flags, env=env)
    tasks = [Job(f"{array}_{n}", f"distquant-{array}_{n}.log") for n in (1, 2)]
    tasks[1].wait_for_log("Calibration 2 of")
    Job(tasks[1].field("JobID")).driver().kill()
    killed = tasks[1].end()
    run("scontrol", "requeue", tasks[1].id)
    tasks[1].wait_for_log("start 2")
    return {"killed": killed, "tasks": [task.end() for task in tasks]}


def processes_beyond(known_pids):
    """Return the command lines of the other processes that are still there after ten seconds."""

    def left():
        return [
            process.info["cmdline"]
            for process in psutil.process_iter(["cmdline"])
            if process.pid not in known_pids and process.info["cmdline"]
        ]

    with suppress(AssertionError):
        until(lambda: not left(), "an empty cluster", seconds=10)
    return left()


def observe(warm, folder, model, *flags):
    """Run every scenario, and return what each one saw.

    The long jobs get the environment `warm`. The plain one starts its workers as usual.
    """
    os.chdir(folder)
    run("ip", "address", "add", f"{INTERFACE_IP}/8", "dev", "lo", "label", INTERFACE)
    daemons = set(psutil.pids())
    seen = {}

    Path(AWKWARD).mkdir()
    plain = submit(
        *("--nodes=2", "--gpus-per-node=1", f"--interface={INTERFACE}", "--srun-arg=--label"),
        *("--partition=main", "--setup=echo set up in $SLURM_JOB_PARTITION"),
        *("--", "quantize", model, "--out", AWKWARD_RUN, *flags),
        log=f"{AWKWARD}/distquant-{{}}.log",
        cwd=AWKWARD,
        env=os.environ | {"SBATCH_PARTITION": "nowhere", "RAY_ADDRESS": "stale"},
    )
    often = "--checkpoint-every=0.01"
    troubled = sbatch("quantize.sbatch", model, "troubled", *flags, often, env=warm)
    # Nothing that takes long comes between a start of this job and `hold`, or the job could end.
    seen["together"] = side_by_side(plain, troubled)
    hold(troubled, Path("troubled/run.json"))
    seen["plain"] = plain.end()

    every_gpu = f"--gpus-per-node={GPUS_PER_NODE}"
    urgent = submit("--partition=urgent", every_gpu, "--", "eval", "no-such-run")
    troubled.wait_for_log("start 2")
    seen["snapshot_before_warning"] = hold(troubled, Path("troubled/run.json"))
    # Less than five minutes are now left. Slurm looks every 30 s, so there is time for others.
    run("scontrol", "update", f"JobId={troubled.id}", "TimeLimit=5")
    seen["mistake"] = urgent.end()
    seen["printed"] = printed_scripts()
    seen |= beside_a_held_job(f"{AWKWARD}/{AWKWARD_RUN}")
    troubled.wait_for_log("Early warning")
    run("scontrol", "update", f"JobId={troubled.id}", "TimeLimit=60")
    troubled.driver().resume()
    seen["sweep"] = sweep(model, text=flags[1], env=warm)
    seen["troubled"] = troubled.end()
    seen["study"] = study_with_a_killed_task(warm)
    return seen | {"processes_left": processes_beyond(daemons)}


if __name__ == "__main__":
    with warm_workers() as variables:
        print(json.dumps(observe(os.environ | variables, *sys.argv[1:])))
