"""The name of every file that distquant stores, in a folder or under a URL alike.

A name is relative to its run, sweep, export or report, and has `/` between its parts.
"""

import re
from pathlib import PurePosixPath

# A run.
MANIFEST = "run.json"
SPARE = ".run.json.spare"
CONFIG = "config.yaml"
CALIBRATION = "calibration"
TOKENS = f"{CALIBRATION}/tokens.safetensors"
ACT_SCALES = f"{CALIBRATION}/act_scales.pt"
RESULTS = "results"
EXPORTS = "exports"
TRIALS = "trials"
SNAPSHOTS = "snapshots"
BACKWARD = "backward"
# Three series of saved hidden states.
RESUMING = f"{SNAPSHOTS}/after"  # to resume a forward pass from
KEPT = f"{BACKWARD}/after"  # the blocks' outputs, which the backward pass needs again
GRADIENTS = f"{BACKWARD}/gradients"  # at a block's input

# A sweep. It also has `trials` and `exports`.
SWEEP = "sweep.json"
CALIBRATIONS = "calibrations"
TEXTS = "texts"

# An export.
RECORD = "distquant.json"
UNFINISHED_RECORD = ".distquant.json.unfinished"  # the record's name until the upload is whole
CARD = "README.md"
SOURCE_CARD = "SOURCE_README.md"

# A report.
REPORT_RECORD = ".distquant-report.json"
REPORT_PAGE = "report.html"
CHARTS = "charts"

# Any of them.
FOLDER_LOCK = ".lock"
URL_LOCKS = ".locks"
PARTIAL = ".partial"  # ends the name of a file or folder that is still being written

# The files that say what a folder holds. They are uploaded in this order.
RECORDS = (SWEEP, RECORD, REPORT_RECORD, SPARE, MANIFEST)

URL_SCHEMES = ("s3", "gs")


def is_url(place: object) -> bool:
    return isinstance(place, str) and place.startswith(tuple(f"{s}://" for s in URL_SCHEMES))


def block_file(index: int) -> str:
    return f"block-{index:04}.safetensors"


def statistics_file(position: int) -> str:
    """The position after the last block holds the statistics of the head's input."""
    return f"{CALIBRATION}/{block_file(position)}"


def snapshot_file(position: int, number: int, series: str = RESUMING) -> str:
    return f"{series}-{position:04}/batch-{number:06}.safetensors"


def result_folder(name: str) -> str:
    return f"{RESULTS}/{name}"


def result_file(name: str, index: int) -> str:
    return f"{result_folder(name)}/{block_file(index)}"


def is_snapshot(name: str, series: str) -> bool:
    """Whether this is a `snapshot_file` of the series, in a run or in one of a sweep's runs."""
    return bool(re.search(rf"(^|/){series}--?\d+/batch-\d+\.safetensors$", name))


def is_trial(name: str) -> bool:
    return PurePosixPath(name).match(f"{TRIALS}/*.json")


def is_record(name: str) -> bool:
    return PurePosixPath(name).name in RECORDS


def is_lock(name: str) -> bool:
    return PurePosixPath(name).name == FOLDER_LOCK or is_url_lock(name)


def is_url_lock(name: str) -> bool:
    """A folder that was downloaded from a URL may hold these too."""
    path = PurePosixPath(name)
    return path.parent.name == URL_LOCKS and path.name.isdecimal()


def is_partial(name: str) -> bool:
    """Whether this is, or lies in, something that `atomic` or a worker has yet to finish."""
    pattern = rf"(\.(.*\.)?[0-9a-f]{{32}}|\.spill-\w+){re.escape(PARTIAL)}"
    return any(re.fullmatch(pattern, part) for part in name.split("/"))


def stays_inside(name: str) -> bool:
    """A record may come from a stranger, so check this before touching a file that it names."""
    return not {"", ".", ".."} & set(name.split("/"))
