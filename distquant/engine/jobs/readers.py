"""Where a model that is scored gets its tensors from.

| Reader | Gives |
|---|---|
| `Written` | An export of ours, from its own files, through its target's reader |
| `Unwritten` | A plan that has no export: from the run's stored blocks, or rounded as they come |
| `Checkpoint` | Anyone's checkpoint, by its labels |

Each gives tensors by role, and the scoring job treats them all alike.
"""

from dataclasses import dataclass, field, replace
from operator import methodcaller
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from distquant.base.paths import result_file, statistics_file
from distquant.base.tensorfile import NamedTensors, save_tensors
from distquant.config import LayoutOptions
from distquant.engine.job import EMBEDDING, Context, read_stage
from distquant.model.deferred import Deferred, LazyTensors
from distquant.model.layout import BlockLayout, Tensors, keyed
from distquant.model.source import Source
from distquant.quant.block import quantize_block, rounded_by_target, stacked, with_codes
from distquant.quant.diagnosis import SiteDiagnosis, diagnose
from distquant.quant.formats import LayerFormat
from distquant.quant.head import quantize_head
from distquant.quant.plan import Plan
from distquant.quant.served import Served
from distquant.quant.smoothing import Choices, Smoothed, smooth_block
from distquant.quant.statistics import Statistics
from distquant.quant.weight import Weight
from distquant.store.result import TABLES, Result
from distquant.writers import BlockReader, writer_for


@dataclass(frozen=True)
class FloatBlock:
    """One block of the model that a plan applies to, and what the readers of it share."""

    index: int
    tensors: LazyTensors
    statistics: Statistics | None
    choices: Choices  # of alpha, so that plans with a site in common search it once


@dataclass(frozen=True)
class QuantizedBlock:
    tensors: LazyTensors  # with any smoothers and scales
    sites: dict[str, SiteDiagnosis] | None = None


@dataclass(frozen=True)
class Reader:
    plan: Plan
    decoding: bool = field(default=False, kw_only=True)  # score it as it generates, token by token

    @property
    def dtype(self) -> torch.dtype | None:
        """The type that it is shipped in, and so computes in. None is the float model's."""
        return getattr(torch, self.plan.dtype) if self.plan.dtype else None

    @property
    def simulated_plan(self) -> Plan:
        """The formats that its inputs are rounded to."""
        return while_decoding(self.plan) if self.decoding else self.plan

    @property
    def reads_statistics(self) -> bool:
        return False

    def inputs(self, position: int) -> list[str]:
        """List the files of the run folder that it reads at a stage."""
        return []

    def tables_key(self) -> object:
        """Return what is equal for readers whose tables are alike. A table is large, so they
        share it."""
        raise NotImplementedError

    def block(self, context: Context, floats: FloatBlock) -> QuantizedBlock:
        raise NotImplementedError

    def outer(self, context: Context, table: str, floats: LazyTensors) -> LazyTensors:
        """Give its version of `floats`, which lie outside the blocks and hold this `table`."""
        raise NotImplementedError

    def _as_loaded(self, tensors: LazyTensors, layout: BlockLayout, index: int) -> LazyTensors:
        """Some consumers take float weights, and round them as they load them."""
        if not self.plan.rounded_by_target:
            return tensors
        return with_codes(layout, tensors, rounded_by_target(tensors, layout, self.plan, index))


@dataclass(frozen=True)
class Unwritten(Reader):
    stored_as: str | None = None  # a result's name. Without one, each block is rounded as it comes
    diagnoses: bool = field(default=False, kw_only=True)  # also measure the error at each site

    @property
    def reads_statistics(self) -> bool:
        return self._diagnoses or self.stored_as is None

    @property
    def _diagnoses(self) -> bool:
        return self.diagnoses and not self.decoding

    def inputs(self, position: int) -> list[str]:
        names = [result_file(self.stored_as, position)] if self.stored_as else []
        if self.reads_statistics:
            names.append(statistics_file(position))
        return names

    def tables_key(self) -> object:
        plan = self.plan
        return plan if plan.stored_head else (plan.embedding, plan.head.weight, plan.dtype)

    def block(self, context: Context, floats: FloatBlock) -> QuantizedBlock:
        source = context.source
        plan = self.plan
        index = floats.index
        statistics = floats.statistics
        layout = source.arch.block(index)
        smoothed = Smoothed(floats.tensors)
        if statistics is not None and self.reads_statistics:
            smoothed = smooth_block(
                floats.tensors, statistics, source.arch, plan, index, floats.choices
            )
        if self.stored_as is None:
            stored = quantize_block(smoothed, statistics, source, plan, index)
        else:
            stored = load_file(context.folder / result_file(self.stored_as, index))
            stored = stacked(layout, stored, floats.tensors)
        tensors = with_codes(layout, self._as_shipped(floats.tensors, source), stored)
        tensors = self._as_loaded(tensors, layout, index)
        if statistics is None or not self._diagnoses:
            return QuantizedBlock(tensors)
        return QuantizedBlock(tensors, diagnose(tensors, smoothed, statistics, layout, plan, index))

    def outer(self, context: Context, table: str, floats: LazyTensors) -> LazyTensors:
        source = context.source
        dtype = self.dtype or source.dtype
        tensors = self._as_shipped(floats, source)
        if table == "head" and self.plan.stored_head:
            stored = self._stored_head(context, floats)
            head = Weight.taken_from(stored, table).floats().to(dtype)
            return {**tensors, **stored, "head.weight": head}
        is_rounded = self.plan.embedding if table == "embedding" else self.plan.head.weight
        if not is_rounded:
            return tensors
        chunks = Result(source, self.plan).table(table)
        return tensors | {f"{table}.weight": torch.cat([c.floats().to(dtype) for c in chunks])}

    def _stored_head(self, context: Context, floats: LazyTensors) -> Tensors:
        arch = context.source.arch
        if self.stored_as:
            return load_file(context.folder / result_file(self.stored_as, arch.blocks))
        return quantize_head(floats, context.statistics(arch.blocks, floats), arch, self.plan)

    def _as_shipped(self, tensors: LazyTensors, source: Source) -> LazyTensors:
        """Cast the floats as a writer would, since some targets round them afterwards."""
        if self.dtype is None:
            return tensors
        cast = methodcaller("to", self.dtype)
        return tensors | {
            name: Deferred(cast, (tensor,))
            for name, tensor in tensors.items()
            if isinstance(tensor, Deferred) or tensor.dtype == source.dtype
        }


@dataclass(frozen=True)
class Written(Reader):
    target: str
    layout: LayoutOptions
    folder: Path
    # For workers that can't see `folder`: where in the run folder the driver has put each stage.
    relay: str | None = None
    _opened: list[BlockReader] = field(default_factory=list, init=False, compare=False, repr=False)

    def inputs(self, position: int) -> list[str]:
        return [] if self.relay is None else [f"{self.relay}/stage{position}.safetensors"]

    def tables_key(self) -> object:
        return self.folder

    def block(self, context: Context, floats: FloatBlock) -> QuantizedBlock:
        layout = context.source.arch.block(floats.index)
        device = next(iter(floats.tensors.values())).device
        if self.relay is None:
            stored = self._read_block(context.source, floats.index, device)
        else:
            stored = load_file(context.folder / self.inputs(floats.index)[0])
        stored = {name: tensor.to(device) for name, tensor in stacked(layout, stored, {}).items()}
        tensors = with_codes(layout, {**stored}, stored)
        return QuantizedBlock(self._as_loaded(tensors, layout, floats.index))

    def outer(self, context: Context, table: str, floats: LazyTensors) -> LazyTensors:
        if self.relay is None:
            return {**self._read_outer(context.source, set(floats))}
        position = EMBEDDING if table == "embedding" else context.source.arch.blocks
        return {**load_file(context.folder / self.inputs(position)[0])}

    def relayed(self, source: Source, run_folder: Path, relay: str) -> "Written":
        """Read the export here, into a file for each stage, which the ring sends to its worker."""
        relayed = replace(self, relay=relay)
        for position in range(EMBEDDING, source.arch.blocks + 1):
            if 0 <= position < source.arch.blocks:
                tensors = self._read_block(source, position, torch.device("cpu"))
            else:
                names = read_stage(replace(source, shapes_only=True), position, head=True)
                tensors = self._read_outer(source, set(names))
            copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
            save_tensors(run_folder / relayed.inputs(position)[0], copies)
        return relayed

    def _reader(self, source: Source) -> BlockReader:
        if not self._opened:
            shapes = Result(source, self.plan).shapes()
            self._opened.append(writer_for(self.target).read_back(self.folder, shapes, self.layout))
        return self._opened[0]

    def _read_block(self, source: Source, index: int, device: torch.device) -> Tensors:
        read = self._reader(source)
        if hasattr(read, "codes"):  # a block of experts would be too large in floats
            return self._joined(source, read.codes(index, device), set())
        linears = source.arch.block(index).linears.values()
        return self._joined(source, read(index), {f"{key}.weight" for key in keyed(linears)})

    def _read_outer(self, source: Source, names: set[str]) -> Tensors:
        chunks = ((name, chunk) for name, chunk in self._reader(source)(None) if name in names)
        return self._joined(source, chunks, {f"{table}.weight" for table in TABLES})

    def _joined(self, source: Source, chunks: NamedTensors, matrices: set[str]) -> Tensors:
        """Join each tensor's chunks of rows. A reader decodes `matrices` to float32, so those are
        narrowed as they come."""
        dtype = self.dtype or source.dtype
        parts: dict[str, list[Tensor]] = {}
        for name, chunk in chunks:
            if name in matrices:
                chunk = chunk.to(dtype)
            elif name.endswith(".input_scale") or name in ("k_scale", "v_scale"):
                chunk = torch.atleast_1d(chunk)  # some targets keep it as a scalar
            parts.setdefault(name, []).append(chunk)
        tensors = {}
        while parts:
            name, rows = parts.popitem()
            tensors[name] = rows[0] if len(rows) == 1 else torch.cat(rows)
        return writer_for(self.target).as_computed(tensors, source)


@dataclass(frozen=True)
class Checkpoint(Reader):
    """Its tensors come from a source of its own, which the ring reads ahead."""

    served: Served

    @property
    def dtype(self) -> torch.dtype | None:
        return self.served.source.dtype

    def tables_key(self) -> object:
        return id(self.served)

    def block(self, context: Context, floats: FloatBlock) -> QuantizedBlock:
        return QuantizedBlock(floats.tensors | self.served.scales[floats.index])

    def outer(self, context: Context, table: str, floats: LazyTensors) -> LazyTensors:
        return floats


def while_decoding(plan: Plan) -> Plan:
    """While a model generates, each call is one token."""

    def per_token(layer: LayerFormat) -> LayerFormat:
        if layer.input is None or layer.input.per != "call":
            return layer
        return replace(layer, input=replace(layer.input, per="token"))

    return plan.with_formats(per_token)
