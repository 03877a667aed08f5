"""Run a distquant command once its modules are imported: python -m benchmarks.timed_command ARGS

The last line of output is JSON. It gives the command's time, and the memory in use before it began.
"""

import gc
import json
import resource
import sys
import time
from importlib import import_module
from unittest.mock import patch

# A command imports these only when it needs them, which would add seconds to its time.
LAZY_IMPORTS = (
    "transformers.models.llama.modeling_llama",
    "distquant.cli.summary",
    "distquant.evaluation.chosen",
)


def main() -> None:
    gc.set_threshold(200_000)  # Imports make millions of objects, which take long to scan.
    for module in LAZY_IMPORTS:
        import_module(module)
    from distquant import cli
    from distquant.writers import mediapipe_bins

    # That target refuses a Falcon of any depth but the published one, and ours is shallower.
    with patch.object(mediapipe_bins, "check_sizes", lambda arch: None):
        bytes_before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        started = time.perf_counter()
        status = cli.main(sys.argv[1:])
        seconds = time.perf_counter() - started
    if status:
        sys.exit(status)
    print(json.dumps({"seconds": seconds, "bytes_before": bytes_before}))


if __name__ == "__main__":
    main()
