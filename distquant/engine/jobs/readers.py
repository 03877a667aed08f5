"""Readers give the scoring job a quantized model's tensors, by role, wherever those are stored.

| Reader | Gives |
|---|---|
| `Written` | An export of ours or anyone's GGUF file, through its target's reader |
| `Unwritten` | A plan that has no export: from the run's stored blocks, or rounded as they come |
| `Checkpoint` | A third-party checkpoint, by its labels |
"""

from collections.abc import Collection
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
from distquant.model.layout import BlockLayout, Tensors, layers_by_key
from distquant.model.source import Source
from distquant.quant.block import quantize_block, rounded_by_target, stack_experts, with_codes
from distquant.quant.diagnosis import SiteDiagnosis, diagnose
from distquant.quant.formats import LayerFormat
from distquant.quant.head import HEAD_INPUT_SCALE, quantize_head
from distquant.quant.plan import Plan
from distquant.quant.smoothing import Choices, Smoothed, smooth_block
from distquant.quant.statistics import Statistics
from distquant.quant.third_party import ThirdPartyCheckpoint
from distquant.quant.weight import Weight
from distquant.store.result import TABLES, Result
from distquant.writers import BlockReader, CodeReader, writer_for


@dataclass(frozen=True)
class FloatBlock:
    """One block of the float model, with what all readers of that block share."""

    index: int
    tensors: LazyTensors
    statistics: Statistics | None
    choices: Choices  # This caches each site's alpha, so that several plans search for it once.


@dataclass(frozen=True)
class QuantizedBlock:
    """One block as a reader gives it: weights, smoothers and scales, and any errors by site."""

    tensors: LazyTensors
    sites: dict[str, SiteDiagnosis] | None = None


@dataclass(frozen=True)
class Reader:
    """The source of one quantized model's tensors. Subclasses say where the tensors come from."""

    plan: Plan
    decoding: bool = field(default=False, kw_only=True)  # Score it as if generating token by token.

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype that the model is shipped and computed in. None means the float model's."""
        return getattr(torch, self.plan.dtype) if self.plan.dtype else None

    @property
    def simulated_plan(self) -> Plan:
        """The plan by which the layers' inputs are rounded during scoring."""
        return while_decoding(self.plan) if self.decoding else self.plan

    @property
    def reads_statistics(self) -> bool:
        """Whether the reader needs each block's calibration statistics."""
        return False

    def inputs(self, position: int) -> list[str]:
        """List the files of the run folder that the reader needs at one stage of the ring."""
        return []

    def tables_key(self) -> object:
        """Return a key that is equal for readers with the same embedding and head.

        Those matrices are large, so such readers share one copy.
        """
        raise NotImplementedError

    def block(self, context: Context, floats: FloatBlock) -> QuantizedBlock:
        """Return the quantized version of one float block."""
        raise NotImplementedError

    def outer(self, context: Context, table: str, floats: LazyTensors) -> LazyTensors:
        """Return the quantized model's version of `floats`, which lie outside the blocks.

        `table` says which end of the model they are: `embedding` or `head`.
        """
        raise NotImplementedError

    def _round_as_consumer(
        self, tensors: LazyTensors, layout: BlockLayout, index: int
    ) -> LazyTensors:
        """Round a block's float weights, if the target leaves that to the program that loads it."""
        if not self.plan.rounded_by_target:
            return tensors
        return with_codes(layout, tensors, rounded_by_target(tensors, layout, self.plan, index))


@dataclass(frozen=True)
class Unwritten(Reader):
    """A plan that has no export. Its blocks are a stored result's, or are rounded on the fly."""

    stored_as: str | None = None  # This is the stored result's name, if there is one.
    diagnoses: bool = field(default=False, kw_only=True)  # Also measure the error at each site.

    @property
    def reads_statistics(self) -> bool:
        return self._measures_sites or self.stored_as is None

    @property
    def _measures_sites(self) -> bool:
        """Whether to diagnose. The copy that scores decoding would only repeat the diagnosis."""
        return self.diagnoses and not self.decoding

    def inputs(self, position: int) -> list[str]:
        names = []
        if self.stored_as:
            names.append(result_file(self.stored_as, position))
        if self.reads_statistics:
            names.append(statistics_file(position))
        return names

    def tables_key(self) -> object:
        plan = self.plan
        if plan.stored_head:
            return plan
        return plan.embedding, plan.head.weight, plan.dtype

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
            stored = stack_experts(layout, stored, floats.tensors)

        tensors = with_codes(layout, self._cast_as_shipped(floats.tensors, source), stored)
        tensors = self._round_as_consumer(tensors, layout, index)
        if statistics is None or not self._measures_sites:
            return QuantizedBlock(tensors)
        return QuantizedBlock(tensors, diagnose(tensors, smoothed, statistics, layout, plan, index))

    def outer(self, context: Context, table: str, floats: LazyTensors) -> LazyTensors:
        source = context.source
        dtype = self.dtype or source.dtype
        tensors = self._cast_as_shipped(floats, source)
        if table == "head" and self.plan.stored_head:
            stored = self._calibrated_head(context, floats)
            head = Weight.taken_from(stored, table)
            if head.input_scale is not None:
                stored[HEAD_INPUT_SCALE] = head.input_scale
            return {**tensors, **stored, "head.weight": head.floats().to(dtype)}

        weight_format = self.plan.embedding if table == "embedding" else self.plan.head.weight
        if weight_format is None:
            return tensors
        chunks = Result(source, self.plan).table(table)
        rounded = torch.cat([chunk.floats().to(dtype) for chunk in chunks])
        return tensors | {f"{table}.weight": rounded}

    def _calibrated_head(self, context: Context, floats: LazyTensors) -> Tensors:
        """Return the codes of a head that is rounded from statistics: stored, or made now."""
        arch = context.source.arch
        if self.stored_as:
            return load_file(context.folder / result_file(self.stored_as, arch.blocks))
        return quantize_head(floats, context.statistics(arch.blocks, floats), arch, self.plan)

    def _cast_as_shipped(self, tensors: LazyTensors, source: Source) -> LazyTensors:
        """Cast float tensors lazily to the export's dtype, as a writer does before any rounding."""
        if self.dtype is None:
            return tensors
        cast = methodcaller("to", self.dtype)
        shipped = dict(tensors)
        for name, tensor in tensors.items():
            if isinstance(tensor, Deferred) or tensor.dtype == source.dtype:
                shipped[name] = Deferred(cast, (tensor,))
        return shipped


@dataclass
class _OpenFiles:
    """An export's files, which each process opens when it first needs them."""

    values: BlockReader | None = None
    codes: CodeReader | None = None


@dataclass(frozen=True)
class Written(Reader):
    """One of our exports, read back from its own files by its target's reader."""

    target: str
    layout: LayoutOptions
    folder: Path  # For gguf, this may be one file.
    # If workers can't see `folder`, the driver copies each stage into this subfolder of the run.
    relay: str | None = None
    _open: _OpenFiles = field(default_factory=_OpenFiles, init=False, compare=False, repr=False)

    def inputs(self, position: int) -> list[str]:
        return [] if self.relay is None else [self._relay_file(position)]

    def tables_key(self) -> object:
        return self.folder

    def block(self, context: Context, floats: FloatBlock) -> QuantizedBlock:
        layout = context.source.arch.block(floats.index)
        device = next(iter(floats.tensors.values())).device
        if self.relay is None:
            stored = self._read_block(context.source, floats.index, device)
        else:
            stored = load_file(context.folder / self._relay_file(floats.index))
        stored = {
            name: tensor.to(device) for name, tensor in stack_experts(layout, stored, {}).items()
        }
        tensors = with_codes(layout, {**stored}, stored)
        return QuantizedBlock(self._round_as_consumer(tensors, layout, floats.index))

    def outer(self, context: Context, table: str, floats: LazyTensors) -> LazyTensors:
        if self.relay is None:
            return {**self._read_outer(context.source, set(floats))}
        position = EMBEDDING if table == "embedding" else context.source.arch.blocks
        return {**load_file(context.folder / self._relay_file(position))}

    def relay_through_run(self, source: Source, run_folder: Path, relay: str) -> "Written":
        """Copy the export into a file for each stage, and return a reader of those files.

        The files go into the run's subfolder `relay`, from where the ring sends them to workers.
        """
        relayed = replace(self, relay=relay)
        for position in range(EMBEDDING, source.arch.blocks + 1):
            if 0 <= position < source.arch.blocks:
                tensors = self._read_block(source, position, torch.device("cpu"))
            else:
                names = read_stage(replace(source, shapes_only=True), position, head=True)
                tensors = self._read_outer(source, set(names))
            copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
            save_tensors(run_folder / relayed._relay_file(position), copies)
        return relayed

    def _relay_file(self, position: int) -> str:
        return f"{self.relay}/stage{position}.safetensors"

    def _value_reader(self, source: Source) -> BlockReader:
        """Return the target's reader of dequantized values, opening the export on first use."""
        if self._open.values is None:
            shapes = Result(source, self.plan).shapes()
            self._open.values = writer_for(self.target).read_back(self.folder, shapes, self.layout)
        return self._open.values

    def _read_block(self, source: Source, index: int, device: torch.device) -> Tensors:
        """Read one block from the export: as codes if the target can, and otherwise as floats."""
        read_codes = writer_for(self.target).read_codes
        if read_codes is None:
            linears = source.arch.block(index).linears.values()
            matrices = {f"{key}.weight" for key in layers_by_key(linears)}
            return self._join_chunks(source, self._value_reader(source)(index), matrices)

        # Codes are preferred because a block of experts would be too large in floats.
        if self._open.codes is None:
            self._open.codes = read_codes(self.folder, Result(source, self.plan).shapes())
        return self._join_chunks(source, self._open.codes(index, device), matrices=())

    def _read_outer(self, source: Source, names: set[str]) -> Tensors:
        """Read the named tensors outside the blocks from the export, and any scale of the head."""
        if "head.weight" in names:
            names = names | {HEAD_INPUT_SCALE}
        all_chunks = self._value_reader(source)(None)
        chunks = ((name, chunk) for name, chunk in all_chunks if name in names)
        return self._join_chunks(source, chunks, {f"{table}.weight" for table in TABLES})

    def _join_chunks(
        self, source: Source, chunks: NamedTensors, matrices: Collection[str]
    ) -> Tensors:
        """Concatenate each tensor's chunks of rows, and convert them to the model's definitions.

        The target's reader gives `matrices` in float32, so those are narrowed as they arrive.
        """
        dtype = self.dtype or source.dtype
        chunks_by_name: dict[str, list[Tensor]] = {}
        for name, chunk in chunks:
            if name in matrices:
                chunk = chunk.to(dtype)
            elif name.endswith(".input_scale") or name in ("k_scale", "v_scale"):
                chunk = torch.atleast_1d(chunk)  # Some targets store such a scale as a scalar.
            chunks_by_name.setdefault(name, []).append(chunk)

        # Popping frees each tensor's chunks once they are joined.
        tensors = {}
        while chunks_by_name:
            name, pieces = chunks_by_name.popitem()
            tensors[name] = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        return writer_for(self.target).as_computed(tensors, source)


@dataclass(frozen=True)
class Checkpoint(Reader):
    """The reader of a third-party checkpoint.

    The ring reads the checkpoint's dequantized weights, and passes them in as `floats`. So only the
    scales of its inputs are left to add.
    """

    checkpoint: ThirdPartyCheckpoint

    @property
    def dtype(self) -> torch.dtype | None:
        return self.checkpoint.source.dtype

    def tables_key(self) -> object:
        return id(self.checkpoint)

    def block(self, context: Context, floats: FloatBlock) -> QuantizedBlock:
        return QuantizedBlock(floats.tensors | self.checkpoint.scales[floats.index])

    def outer(self, context: Context, table: str, floats: LazyTensors) -> LazyTensors:
        head_scales = self.checkpoint.scales[-1]
        return floats | head_scales if table == "head" else floats


def while_decoding(plan: Plan) -> Plan:
    """Return the plan as it acts during generation, where a scale per call is one per token."""

    def per_token(layer: LayerFormat) -> LayerFormat:
        if layer.input is None or layer.input.per != "call":
            return layer
        return replace(layer, input=replace(layer.input, per="token"))

    return plan.with_formats(per_token)
