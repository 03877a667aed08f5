"""Hidden states between two spans: on their way to another worker, or waiting on a disk."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from distquant.base.tensorfile import as_bytes
from distquant.engine.devices import Copier
from distquant.model.states import States


class RawTensor(NamedTuple):
    """A tensor's bytes, or the file that holds them, with its type and shape."""

    data: np.ndarray | Path
    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True)
class StatesMessage:
    """The message that carries one micro-batch's hidden states from one span to the next.

    It holds bytes, since Ray shares a numpy array between processes but pickles a tensor.
    """

    tensors: dict[str, RawTensor]

    @classmethod
    def pack(cls, states: States, spill_to: Path | None = None) -> "StatesMessage":
        """Pack states that are on the host. With `spill_to`, write their bytes to files there."""
        tensors = {}
        for number, (key, tensor) in enumerate(states.items()):
            data = as_bytes(tensor)
            shape = tuple(tensor.shape)
            if spill_to is None:
                tensors[key] = RawTensor(data, tensor.dtype, shape)
            else:
                file = spill_to.with_suffix(f".{number}")
                file.write_bytes(data.data)
                tensors[key] = RawTensor(file, tensor.dtype, shape)
        return cls(tensors)

    def open(self, copier: Copier) -> States:
        """Unpack the states onto the copier's device."""
        states = {}
        for key, (data, dtype, shape) in self.tensors.items():
            # Even a CPU needs a copy, since the object store's memory is read-only.
            tensor = torch.empty(shape, dtype=dtype, pin_memory=copier.uses_pinned_memory)
            as_bytes(tensor)[:] = np.fromfile(data, np.uint8) if isinstance(data, Path) else data
            states[key] = copier.to_device(tensor)
        return states
