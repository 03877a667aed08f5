"""Hidden states between two stages: on their way to another worker, or waiting on disk."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from distquant.base.tensorfile import as_bytes
from distquant.engine.devices import Copier
from distquant.model.states import States


@dataclass(frozen=True)
class Parcel:
    """Ray shares numpy's bytes between processes, where it would pickle and copy a tensor."""

    parts: dict[str, tuple[np.ndarray | Path, torch.dtype, tuple[int, ...]]]

    @classmethod
    def of(cls, states: States, spill_to: Path | None = None) -> "Parcel":
        parts: dict[str, Any] = {}
        for number, (key, tensor) in enumerate(states.items()):
            data, file = as_bytes(tensor), spill_to and spill_to.with_suffix(f".{number}")
            if file:
                file.write_bytes(data.data)
            parts[key] = file or data, tensor.dtype, tuple(tensor.shape)
        return cls(parts)

    def open(self, copier: Copier) -> States:
        states = {}
        for key, (data, dtype, shape) in self.parts.items():
            # A copy, since the object store's memory is read-only.
            tensor = torch.empty(shape, dtype=dtype, pin_memory=copier.pins)
            as_bytes(tensor)[:] = np.fromfile(data, np.uint8) if isinstance(data, Path) else data
            states[key] = copier.to_device(tensor)
        return states
