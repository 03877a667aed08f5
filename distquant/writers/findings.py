"""The records in which a target says what a server would make of an export.

A target has one rule function for each server. The function yields findings, and `consumers.py`
turns those into the server's command, or into the reason why it gets none.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from distquant.model.source import Source
from distquant.quant.formats import LayerFormat
from distquant.quant.plan import Plan

# NVIDIA's compute capabilities, written as SM numbers.
TURING = 75
AMPERE = 80
ADA = 89
HOPPER = 90
BLACKWELL = 100
_GENERATIONS = {
    TURING: "Turing",
    AMPERE: "Ampere",
    ADA: "Ada",
    HOPPER: "Hopper",
    BLACKWELL: "Blackwell",
}


@dataclass(frozen=True)
class Obstacle:
    """A reason why a server can't be used, so that it gets no command."""

    reason: str  # It follows the server's name, as in "fails to load static INT8".
    remedy: str = ""  # It is a sentence with no full stop, such as "Use --recipe int8".
    silent: bool = False  # The server would give wrong results, and no error.

    def describe(self, server: str) -> str:
        """Say in whole sentences what is wrong in this server, and what would work."""
        subject = f"{server}: DO NOT USE. It" if self.silent else server
        remedy = f" {self.remedy}." if self.remedy else ""
        return f"{subject} {self.reason}.{remedy}"


@dataclass(frozen=True)
class Option:
    """A setting without which the server would fail. It is added to the server's command."""

    name: str
    value: str


@dataclass(frozen=True)
class MainFile:
    """The file that the server's command names, for a server that doesn't take the folder."""

    name: str


@dataclass(frozen=True)
class Unchecked:
    """A warning that nobody has run or read the server's loader for such a model."""

    remark: str


@dataclass(frozen=True)
class Gpus:
    """The NVIDIA GPUs on which a server runs a scheme, as compute capabilities."""

    oldest: int
    # On still older GPUs, down to this one, the server leaves the activations unquantized.
    weights_only: int | None = None
    newest: int | None = None  # Later GPUs than this one have no kernel for the scheme.

    def describe(self) -> str:
        """Name the GPUs, as in `NVIDIA Ada or newer (SM 89)`."""
        generation = _GENERATIONS[self.oldest]
        if self.newest is None:
            text = f"NVIDIA {generation} or newer (SM {self.oldest})"
        elif self.newest == self.oldest:
            text = f"NVIDIA {generation} only (SM {self.oldest})"
        else:
            last_generation = _GENERATIONS[self.newest]
            text = f"NVIDIA {generation} to {last_generation} (SM {self.oldest} to {self.newest})"
        if self.weights_only is None:
            return text
        fallback = f"{_GENERATIONS[self.weights_only]} (SM {self.weights_only})"
        return f"{text}; from {fallback} with unquantized activations"


@dataclass(frozen=True)
class SchemeEntry:
    """One row of a target's table of the schemes that it writes."""

    # These servers load the scheme, and no others get a command. None means that the GPUs that a
    # server needs are not known.
    servers: dict[str, Gpus | None]
    # This is the scheme's `quant_algo` in `hf_quant_config.json`, if the export has that file.
    algorithm: str | None = None
    # The scheme is worth having only for a server's kernels, so transformers alone is not enough.
    needs_server: bool = False


SchemeTable = dict[LayerFormat, SchemeEntry]

# A plain string is a remark, which is printed as a comment after the server's command.
Findings = Iterator[Obstacle | Option | MainFile | Unchecked | Gpus | str]

# This maps each server's name to a target's rule function for it.
Servers = dict[str, Callable[[Plan, Source], Findings]]
