"""What a checkpoint's quantization labels say, in the same records for every tool."""

from dataclasses import dataclass, field
from typing import Literal

Tile = tuple[int, int]  # the rows and columns of a matrix that share one scale
WHOLE = 1 << 30  # as a side of a tile, this covers that whole side of any matrix


@dataclass(frozen=True)
class InputScheme:
    """How a server quantizes a layer's input. The fields mean what `InputFormat`'s do."""

    number: str
    per: Literal["static", "token", "call", "group"]
    group_size: int | None = None
    scale: Literal["float", "e4m3", "e8m0", "power_of_two"] = "float"


@dataclass(frozen=True)
class Scheme:
    """How a server runs a quantized layer. `number` and `tile` are None if the labels omit them."""

    number: str | None = None  # of the weight's codes, such as `int4`
    tile: Tile | None = None
    zero_points: bool = False
    reorders: bool = False  # GPTQ's `desc_act`: a tensor `g_idx` says which columns share a scale
    input: InputScheme | None = None  # None if the input stays in float
    drops_input_scale: bool = False  # the tool writes an input scale that servers don't use


@dataclass(frozen=True)
class CacheScheme:
    """How a server quantizes the KV cache."""

    number: str
    per_head: bool = False


@dataclass(frozen=True)
class Labels:
    """All that a `quantization_config` says. The defaults describe a float model."""

    is_quantized: bool = False  # whether the config has labels; its tensors may still be floats
    method: str | None = None  # `quant_method`
    description: str = "float"  # such as `INT4 W4A16`, or `FP4 W4A4 + FP8 W8A8`

    # These fields say how the weights are stored.
    bits: int | None = None  # of the narrowest code; None unless distquant can decode them all
    is_modelopt: bool = False  # ModelOpt has its own packing of INT4, and its own default tiles
    packing: str | None = None  # `gptq`, `gptq_v2` or `awq`, if the codes are in a `qweight`
    undecodable: str | None = None  # why the codes in a `qweight` can't be decoded, if they can't
    block_tiles: tuple[Tile, ...] = ()
    group_sizes: tuple[int, ...] = ()
    unreadable: str | None = None  # why even float weights wouldn't be the model, if they wouldn't

    # These fields say what a server does with each layer.
    schemes: dict[str, Scheme | None] = field(default_factory=dict)  # by target; None means float
    default_scheme: Scheme | None = None  # for a layer that no target selects
    ignore: tuple[str, ...] = ()  # selects the layers that stay in float
    only: tuple[str, ...] = ()  # if there are any, only a layer with one in its name is quantized
    # If this is False, servers run in float any layer whose tensors are float, whatever its scheme.
    names_float_layers: bool = True
    quantizes_head: bool = True  # False if no scheme applies to the head
    # In compressed-tensors, a target or an entry of `ignore` is a module's name, a class or a
    # pattern after `re:`. In GPTQ and AWQ, a target is a *rule*: a pattern, of which the first that
    # matches wins. There an entry of `ignore` is any part of a name. In other tools, a target is a
    # name, and an entry of `ignore` is a glob.
    selects_by: Literal["pattern", "rule", "glob"] = "glob"
    cache: CacheScheme | None = None
    # Each entry is a noun phrase for something that a server would do and these records can't say.
    # If there is any entry, the fields above about each layer are incomplete.
    unsupported: tuple[str, ...] = ()
