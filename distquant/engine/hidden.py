"""Hidden states between two stages: on their way to another worker, or waiting on disk."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from distquant.base.tensorfile import as_bytes


@dataclass(frozen=True)
class Parcel:
    """Ray shares numpy's bytes between processes, where it would pickle and copy a tensor."""

    data: np.ndarray | Path
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor, spill_to: Path | None = None) -> "Parcel":
        if spill_to is not None:
            spill_to.write_bytes(as_bytes(tensor).data)
        return cls(spill_to or as_bytes(tensor), tensor.dtype, tuple(tensor.shape))

    def open(self, device: torch.device) -> Tensor:
        data = np.fromfile(self.data, np.uint8) if isinstance(self.data, Path) else self.data
        # A copy, since the object store's memory is read-only.
        return torch.tensor(data, device=device).view(self.dtype).view(self.shape)
