import argparse
import os
import tempfile
from pathlib import Path

from benchmarks import accuracy, against_peers, experts, ring, writers
from benchmarks.harness import HERE, Bench

ON_CPU = [
    accuracy.accuracy,
    accuracy.second_model,
    against_peers.speed,
    against_peers.speed_nvfp4,
    against_peers.speed_w4,
    against_peers.overhead,
    against_peers.speed_experts,
    against_peers.memory,
    against_peers.eval_memory,
    against_peers.sweep,
    experts.idle_experts,
    ring.workers,
    ring.resume,
    ring.estimate,
    ring.parts,
    writers.writers,
]
PARTS = {part.__name__: part for part in ON_CPU}
DATA = HERE.parent.parent / "shared/data"

parser = argparse.ArgumentParser("python -m benchmarks", description="Prints Markdown tables.")
parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
parser.add_argument(
    "--data", type=Path, default=DATA / "cnn_dailymail.jsonl", help="jsonl with an `article` column"
)
parser.add_argument(
    "--test-text", type=Path, default=DATA / "wikitext2-test.txt", help="plain text to score on"
)
parser.add_argument("--rounds", type=int, default=2, help="of the timed comparisons")
parser.add_argument("--work", type=Path, help="keep the random models here (40 GB), for later runs")
options = parser.parse_args()
if unknown := set(options.parts) - PARTS.keys():
    parser.error(f"no such part: {min(unknown)}")
for flag, path in {"--data": options.data, "--test-text": options.test_text}.items():
    if not path.is_file() and (
        flag == "--data"
        or {"sweep", "eval_memory", "accuracy", "second_model", "idle_experts"}
        & set(options.parts or PARTS)
    ):
        parser.error(f"there is no {path}; pass {flag} (docs/performance.md says how to make it)")

os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["DO_NOT_TRACK"] = "1"
with tempfile.TemporaryDirectory() as scratch:
    work = (options.work or Path(scratch)).resolve()
    work.mkdir(parents=True, exist_ok=True)
    bench = Bench(work, options.data.resolve(), options.test_text.resolve(), options.rounds)
    for part in [PARTS[name] for name in options.parts] or ON_CPU:
        print(f"\n## {part.__name__}\n\n{part.__doc__}", flush=True)
        part(bench)
