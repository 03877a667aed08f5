"""The name of every file that distquant stores, in a folder or under a URL alike.

A name is relative to its run, sweep, export or report, and has `/` between its parts.
"""

import re
from pathlib import PurePosixPath

# A run folder holds these.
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

# A run saves three series of snapshots, which hold what passes between blocks.
RESUMING = f"{SNAPSHOTS}/after"  # A forward pass resumes from these hidden states.
KEPT = f"{BACKWARD}/after"  # The backward pass needs these outputs of the blocks again.
GRADIENTS = f"{BACKWARD}/gradients"  # These are the gradients at a block's input.

# A sweep's folder holds these, and also `trials` and `exports`.
SWEEP = "sweep.json"
CALIBRATIONS = "calibrations"
TEXTS = "texts"

# Beside a run, this folder holds the models that a program had loaded.
LOADED_MODELS = "distquant-models"

# An export holds these.
RECORD = "distquant.json"
UNFINISHED_RECORD = ".distquant.json.unfinished"  # The record has this name during an upload.
CARD = "README.md"
SOURCE_CARD = "SOURCE_README.md"

# A report holds these.
REPORT_RECORD = ".distquant-report.json"
REPORT_PAGE = "report.html"
CHARTS = "charts"

# Any of those folders may hold these.
FOLDER_LOCK = ".lock"
URL_LOCKS = ".locks"
PARTIAL = ".partial"  # This ends the name of a file or folder that is still being written.

# A record is a file that says what its folder holds. Records are uploaded in this order.
RECORDS = (SWEEP, RECORD, REPORT_RECORD, SPARE, MANIFEST)

URL_SCHEMES = ("s3", "gs")

# This matches the temporary names of `files.atomic`, and the folders that workers spill to.
_PARTIAL_NAME = re.compile(rf"(\.(.*\.)?[0-9a-f]{{32}}|\.spill-\w+){re.escape(PARTIAL)}")


def is_url(place: object) -> bool:
    """Return whether `place` is a URL in object storage, such as `s3://bucket/run`."""
    prefixes = tuple(f"{scheme}://" for scheme in URL_SCHEMES)
    return isinstance(place, str) and place.startswith(prefixes)


def block_file(index: int) -> str:
    """Return the name of one block's file, within a result's or the calibration's folder."""
    return f"block-{index:04}.safetensors"


def statistics_file(position: int) -> str:
    """Return the name of the file with one block's calibration statistics.

    The position after the last block holds the statistics of the head's input.
    """
    return f"{CALIBRATION}/{block_file(position)}"


def snapshot_file(position: int, number: int, series: str = RESUMING) -> str:
    """Return the name of the snapshot of micro-batch `number` at the block `position`."""
    return f"{series}-{position:04}/batch-{number:06}.safetensors"


def result_folder(name: str) -> str:
    """Return the name of the folder that holds a result's quantized blocks."""
    return f"{RESULTS}/{name}"


def result_file(name: str, index: int) -> str:
    """Return the name of the file that holds one quantized block of a result."""
    return f"{result_folder(name)}/{block_file(index)}"


def is_snapshot(name: str, series: str) -> bool:
    """Return whether a name is a `snapshot_file` of the series, in a run or a sweep's run."""
    return bool(re.search(rf"(^|/){series}--?\d+/batch-\d+\.safetensors$", name))


def is_trial(name: str) -> bool:
    """Return whether a name is that of a stored score, in a `trials` folder."""
    return PurePosixPath(name).match(f"{TRIALS}/*.json")


def is_record(name: str) -> bool:
    """Return whether a name is that of a file that says what its folder holds."""
    return PurePosixPath(name).name in RECORDS


def is_lock(name: str) -> bool:
    """Return whether a name is that of a folder's lock or of a URL's."""
    return PurePosixPath(name).name == FOLDER_LOCK or is_url_lock(name)


def is_url_lock(name: str) -> bool:
    """Return whether a name is that of a URL's lock, which a downloaded folder may hold too."""
    path = PurePosixPath(name)
    return path.parent.name == URL_LOCKS and path.name.isdecimal()


def is_partial(name: str) -> bool:
    """Return whether a name is, or lies in, a temporary file or folder that is being written."""
    return any(_PARTIAL_NAME.fullmatch(part) for part in name.split("/"))


def stays_inside(name: str) -> bool:
    """Return whether a name is a plain relative path, with no empty, `.` or `..` part.

    A record may come from a stranger, so check this before touching a file that it names.
    """
    return all(part not in ("", ".", "..") for part in name.split("/"))
