"""Anyone's quantized checkpoint, as a server would run it.

Its weights are read as any published ones are. This checks them against their labels, and adds what
is left for run time: the formats and scales of the layers' inputs, and of the KV cache. Each scale
is ticked off as it is used. If one is left, a server does something that we don't, so we refuse.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from distquant.errors import UserError
from distquant.model.formats.checkpoint import ALL_ROWS, Stored, files_of, open_checkpoint
from distquant.model.formats.codes import Decoder
from distquant.model.formats.quantized import LAYER_TENSORS, RUN_TIME_TENSORS, coded_read
from distquant.model.layout import Linear, Tensors
from distquant.model.skeleton import read_config
from distquant.model.source import Source
from distquant.model.vision import MODULE_PREFIX
from distquant.quant.formats import InputFormat, LayerFormat
from distquant.quant.plan import FLOAT_PLAN, Part, Plan, layer_name
from distquant.quant.rounding import as_served
from distquant.quant.served.fusion import (
    check_known_group,
    fused_groups,
    weight_names,
    with_fused_weights,
)
from distquant.quant.served.labels import Cache, Labelling, Scheme, Unsupported, read_labels

# compressed-tensors' and ModelOpt's name, Mistral's, and compressed-tensors' for NVFP4.
_INPUT_SCALES = ("input_scale", "activation_scale", "input_global_scale")


@dataclass(frozen=True)
class Served:
    source: Source  # with the weights that a server would hold
    plan: Plan  # with no format for any weight, since those are rounded already
    scales: tuple[Tensors, ...]  # each block's, as a result would hold them
    formats: str  # in words


def served(source: Source) -> Served:
    name = source.location.name
    try:
        labelling = read_labels(read_config(source.location.weights.folder, name)[1])
        return _Reader(source, labelling).read()
    except Unsupported as error:
        raise UserError(
            f"`eval` can't run {name} as a server would: it has {error}. Score it in its server."
        ) from None


class _Reader:
    def __init__(self, source: Source, labelling: Labelling) -> None:
        self.source = source
        self.labelling = labelling
        self.files = open_checkpoint(source.location.weights.folder)
        kinds = (*LAYER_TENSORS, *RUN_TIME_TENSORS)
        self.unused = {name for name in self.files if name.rpartition(".")[2] in kinds}
        self.divisors = False  # whether the file holds the reciprocals of its input scales

    def read(self) -> Served:
        arch = self.source.arch
        cache = self.labelling.cache
        layers: dict[InputFormat, list[str]] = {}
        scales = tuple(Tensors() for _ in arch.layouts)
        for index, linear in arch.linears():
            names = weight_names(self.source, index, linear)
            schemes = {self._checked_scheme(name) for name in names}
            if len(schemes) > 1:
                raise Unsupported(f"other labels for some experts than for {names[0]}")
            scheme = schemes.pop()
            if scheme is None or scheme.input is None:
                continue
            layers.setdefault(scheme.input, []).append(layer_name(index, linear))
            if scheme.input.calibrated:
                scale = self._input_scale(index, linear, scheme.input)
                scales[index][f"{linear.role}.input_scale"] = scale
        self._share_input_scales(scales)
        self._check_other_layers()
        if cache:
            self._add_cache_scales(cache, scales)
        self._check_all_used()
        mix = tuple(
            Part("inputs", LayerFormat(None, fmt), "none", tuple(names))
            for fmt, names in layers.items()
        )
        plan = replace(FLOAT_PLAN, mix=mix, kv_cache=cache.number if cache else None)
        formats = self.labelling.description + (", KV cache" if cache else "")
        return Served(with_fused_weights(self.source), plan, scales, formats)

    def _module(self, weight: str) -> str:
        """Name a weight's module as the files do."""
        return files_of(self.source.checkpoint[weight])[0].key.name.rpartition(".")[0]

    def _take(self, name: str) -> Tensor:
        self.unused.discard(name)
        return self.files[name].read(ALL_ROWS).float()

    def _checked_scheme(self, weight: str) -> Scheme | None:
        """Return what the labels say of a weight's layer, once its tensors are seen to agree."""
        stored = self.source.checkpoint[weight]
        module = self._module(weight)
        spellings = [module, weight.removesuffix(".weight")]  # labels may use transformers' names
        if self.source.has_vision:
            spellings.append(spellings[1].replace("model.", MODULE_PREFIX, 1))
        scheme = self.labelling.scheme(tuple(spellings))
        if problem := self._mismatch(module, stored, scheme):
            raise UserError(f"{self.source.location.name}: {module} {problem}. Export it again.")
        self.unused -= {read.key.name for read in files_of(stored)} | {f"{module}.weight_shape"}
        if scheme and scheme.drops_input_scale:
            self.unused.discard(f"{module}.input_scale")
        return scheme

    def _mismatch(self, module: str, stored: Stored, scheme: Scheme | None) -> str | None:
        read = coded_read(stored)
        if read is None and scheme is None:
            return None
        if read is None and f"{module}.weight_scale" in self.files:
            return "was saved uncompressed, with float weights beside their scales"
        if read is None:
            return "is in float, and its labels say quantized"
        if scheme is None:
            return "is quantized, and its labels say in float"
        decoder = read.function
        assert isinstance(decoder, Decoder)
        if scheme.number not in (None, decoder.number):
            return f"is in {decoder.number}, and its labels say {scheme.number}"
        if scheme.tile and _within(scheme.tile, stored) != _within(decoder.tile, stored):
            found, stated = (_in_words(tile, stored) for tile in (decoder.tile, scheme.tile))
            return f"has a scale for {found}, and its labels say for {stated}"
        zeros = self.files.get(f"{module}.weight_zero_point")
        if scheme.zero_points and zeros is None:
            return "lacks the weight_zero_point that its labels call for"
        if zeros and not scheme.zero_points and zeros.read(ALL_ROWS).float().any():
            return "has a weight_zero_point, and its labels say symmetric"
        return None

    def _input_scale(self, index: int, linear: Linear, fmt: InputFormat) -> Tensor:
        """Return the layer's static scale, or one for each of its experts."""
        scales = []
        for module in map(self._module, weight_names(self.source, index, linear)):
            names = (f"{module}.{kind}" for kind in _INPUT_SCALES)
            name = next((name for name in names if name in self.files), None)
            if name is None:
                raise UserError(
                    f"{self.source.location.name} lacks {module}.input_scale, or that tensor under "
                    "another tool's name, which its labels call for."
                )
            self.divisors = name.endswith("global_scale")
            scale = self._scalar(name)
            scales.append(1 / scale if self.divisors else scale)
        stack = as_served(torch.stack(scales), fmt)
        return stack if linear.experts else stack[0]

    def _scalar(self, name: str) -> Tensor:
        scale = self._take(name)
        if scale.numel() != 1:
            raise Unsupported(f"{scale.numel()} values in {name}, where its labels call for one")
        return scale.reshape(1)

    def _share_input_scales(self, scales: tuple[Tensors, ...]) -> None:
        """Fused layers round their input once. vLLM takes the largest number in their files, even
        where that is a reciprocal. For experts it always takes the largest scale."""
        for index, group in fused_groups(self.source):
            keys = [key for each in group if (key := f"{each.role}.input_scale") in scales[index]]
            found = [scales[index][key] for key in keys]
            if all(torch.equal(scale, found[0]) for scale in found):
                continue
            check_known_group(self.source, index, group)
            least = self.divisors and not group[0].experts
            shared = torch.stack(found).amin(0) if least else torch.stack(found).amax(0)
            scales[index].update(dict.fromkeys(keys, shared))

    def _check_other_layers(self) -> None:
        """The head, a router or an indexer may be quantized too. Their weights are decoded like any
        others, but the simulation has no way to round their inputs."""
        source = self.source
        layers = {name for place in source.arch.linears() for name in weight_names(source, *place)}
        for name, stored in source.checkpoint.items():
            if name not in layers and coded_read(stored):
                scheme = self._checked_scheme(name)
                if scheme and scheme.input:
                    raise Unsupported(f"labels that round the inputs of {self._module(name)}")

    def _add_cache_scales(self, cache: Cache, scales: tuple[Tensors, ...]) -> None:
        arch = self.source.arch
        if not any(layout.attention for layout in arch.layouts):
            raise Unsupported("a quantized KV cache that holds no plain keys and values")
        for index, layout in enumerate(arch.layouts):
            module = f"{arch.family.blocks}.{index}.{layout.attention}"
            for kind in "kv":
                # The second is ModelOpt's name, and the third an old one for both scales.
                places = (f"{kind}_scale", f"{kind}_proj.{kind}_scale", "kv_scale")
                names = (self.source.stored_name(f"{module}.{place}") for place in places)
                name = next((name for name in names if name in self.files), None)
                if name is None:
                    scale = torch.ones(1)  # as a server takes it to be
                else:
                    scale = (
                        self._take(name).view(-1, 1, 1) if cache.per_head else self._scalar(name)
                    )
                scales[index][f"{kind}_scale"] = scale

    def _check_all_used(self) -> None:
        """Text reaches no tower and no draft layer, so their scales can't change a score."""
        source = self.source
        idle = [*source.carried.values(), *source.extras.values()]
        idle_names = [files_of(stored)[0].key.name for stored in idle]
        weights = (name for name in source.arch.outside if name.endswith(".weight"))
        outer_modules = {self._module(name) for name in weights}
        for name in idle_names:
            if name.rpartition(".")[0] in outer_modules and "scale" in name:
                raise Unsupported(f"the tensor {name}")
        # A cache's scales lie one level above the weights.
        idle_modules = {name.rsplit(".", up)[0] for name in idle_names for up in (1, 2)}
        running = {self._module(name).rpartition(".")[0] for name in source.checkpoint}
        idle_modules -= running | outer_modules
        for name in sorted(self.unused):
            if name.rpartition(".")[0] in idle_modules:
                continue
            if not name.endswith("_zero_point") or self._take(name).any():
                raise Unsupported(f"the tensor {name}, which its labels don't call for")


def _within(tile: tuple[int, int], matrix: Stored) -> tuple[int, ...]:
    return tuple(min(side, length) for side, length in zip(tile, matrix.shape, strict=True))


def _in_words(tile: tuple[int, int], matrix: Stored) -> str:
    rows, columns = _within(tile, matrix)
    return f"{rows} by {columns} weights"
