"""compressed-tensors' labels, which give a scheme to each group of target modules."""

from dataclasses import dataclass

from distquant.errors import UserError
from distquant.model.formats.labels.records import (
    WHOLE,
    CacheScheme,
    InputScheme,
    Labels,
    Scheme,
    Tile,
)
from distquant.model.formats.labels.section import Section

_DEFAULT_BITS = 8
_NUMBERS = ("fp8", "fp4", "int8", "int4")
# Weights may also be in these, since any width can be packed.
_PACKED_NUMBERS = ("int2", "int3", "int5", "int6", "int7")


@dataclass(frozen=True)
class Arguments:
    """compressed-tensors' `QuantizationArgs`: how weights, inputs or the KV cache are quantized."""

    kind: str  # `int` or `fp`
    stated_bits: int | None
    symmetric: bool
    strategy: str  # what shares a scale, such as `channel`
    group_size: int | None
    block_structure: Tile | None
    dynamic: bool | str  # `local` if only the groups' scales are found at run time
    scale_dtype: str

    @property
    def bits(self) -> int:
        return _DEFAULT_BITS if self.stated_bits is None else self.stated_bits

    @property
    def number(self) -> str:
        """The type of the codes, by distquant's name for it, such as `fp8`."""
        return f"{self.kind}{self.bits}"


@dataclass(frozen=True)
class Group:
    """One entry of `config_groups`: some target modules, and how they are quantized."""

    targets: tuple[str, ...]
    weights: Arguments | None
    inputs: Arguments | None
    storage: str | None  # how the codes are packed, such as `pack-quantized`


def parse(section: Section) -> Labels:
    """Parse compressed-tensors' labels.

    The labels of an unknown tool come here too. They can't be scored, but the weights can be
    decoded if `config_groups` describe them.
    """
    method = section.take("quant_method")
    is_implied = method is None and "config_groups" in section.stated
    if method != "compressed-tensors" and not is_implied:
        section.refuse_method()

    section.skip("version", "global_compression_ratio")
    section.skip("quantization_status")  # The tensors' names and types say the same.
    sparsity = section.take("sparsity_config", dict, default={})
    if sparsity.get("format", "dense") != "dense":
        section.refuse("the label `sparsity_config`")

    groups = read_groups(section)
    schemes: dict[str, Scheme | None] = {}
    for group in groups:
        # If two groups list the same target, vLLM and transformers both take the later group.
        schemes.update(dict.fromkeys(group.targets, _group_scheme(group, section)))

    return Labels(
        description=_describe(groups),
        bits=min(map(_decodable_bits, groups), default=0) or None,
        schemes=schemes,
        ignore=section.take_names("ignore"),
        selects_by="pattern",
        cache=read_cache(section, "kv_cache_scheme"),
    )


def read_groups(section: Section) -> list[Group]:
    """Return the entries of `config_groups`, in the file's order."""
    stated = section.stated.get("config_groups") or {}
    if not isinstance(stated, dict) or not all(isinstance(g, dict) for g in stated.values()):
        raise UserError(
            "The `config_groups` in config.json must spell out each group's scheme, as servers "
            "need them to. Export the model again."
        )

    default_storage = section.take("format")
    groups = []
    for entry in section.take_sections("config_groups").values():
        group = Group(
            targets=entry.take_names("targets"),
            weights=_read_arguments(entry, "weights"),
            inputs=_read_arguments(entry, "input_activations"),
            storage=entry.take("format") or default_storage,
        )
        entry.refuse_unread()
        groups.append(group)
    return groups


def read_cache(section: Section, key: str) -> CacheScheme | None:
    """Return the KV cache's scheme from the label `key`, or None if the cache stays in float.

    The label holds either the name of a number type or a `QuantizationArgs`.
    """
    stated = section.take(key) or "none"
    if isinstance(stated, str):
        number = stated.lower()
        if number not in ("fp8", "int8", "none"):
            section.refuse(f"a KV cache in {stated}")
        return None if number == "none" else CacheScheme(number)

    cache = _read_arguments(section, key)
    if cache is None:
        return None
    if cache.dynamic or not cache.symmetric:
        section.refuse("a `kv_cache_scheme` with dynamic scales, or with zero points")
    if cache.strategy not in ("tensor", "attn_head"):
        section.refuse(f"a `kv_cache_scheme` with scales per {cache.strategy}")
    return CacheScheme(cache.number, per_head=cache.strategy == "attn_head")


def _read_arguments(holder: Section, key: str) -> Arguments | None:
    """Return the `QuantizationArgs` under `key` with its defaults, or None if there is none."""
    section = holder.take_section(key)
    if section is None:
        return None

    section.skip("observer", "observer_kwargs", "zp_dtype")  # These say only how it was made.
    order = section.take("actorder")
    if order in (True, "group", "dynamic"):  # The other orders leave the columns in place.
        section.refuse(f"an `actorder` of {order}")

    group_size = section.take("group_size", int)
    strategy = section.take("strategy", default=_implied_strategy(group_size))
    arguments = Arguments(
        kind=str(section.take("type", default="int")).lower().replace("float", "fp"),
        stated_bits=section.take("num_bits"),
        symmetric=section.take("symmetric", default=True),
        strategy=str(strategy).lower(),
        group_size=group_size,
        block_structure=section.take_tile("block_structure"),
        dynamic=section.take("dynamic", default=False),
        scale_dtype=str(section.take("scale_dtype", default="")),
    )
    section.refuse_unread()
    is_packed_weight = key == "weights" and arguments.number in _PACKED_NUMBERS
    if arguments.number not in _NUMBERS and not is_packed_weight:
        section.refuse(f"values in {arguments.number}")
    return arguments


def _implied_strategy(group_size: int | None) -> str:
    """Return the strategy that compressed-tensors assumes if the labels state none."""
    if group_size is None:
        return "tensor"
    return "group" if group_size > 0 else "channel"


def _decodable_bits(group: Group) -> int:
    """Return the bits of a group's weight codes, or 0 if distquant can't decode them."""
    weights = group.weights
    if weights is None or weights.stated_bits is None:
        return 0
    if weights.bits not in (4, 8) and weights.number not in _PACKED_NUMBERS:
        return 0
    is_plain_int8 = group.storage == "int-quantized" and weights.bits == 8
    if weights.kind != "int" or group.storage == "pack-quantized" or is_plain_int8:
        return weights.bits
    return 0


def _group_scheme(group: Group, section: Section) -> Scheme | None:
    """Return how a server runs a group's layers. Note in `section` what can't be followed."""
    weights = group.weights
    if weights is None:  # Such a group may quantize attention's queries.
        section.refuse(f"a group that rounds only the activations of {list(group.targets)}")
        return None

    tiles = {
        "tensor": (WHOLE, WHOLE),
        "channel": (1, WHOLE),
        "block": weights.block_structure,
    }
    if weights.group_size is not None:
        tiles["group"] = tiles["tensor_group"] = (1, weights.group_size)
    if weights.dynamic or weights.strategy not in tiles:
        section.refuse(f"weights that are `dynamic`, or per {weights.strategy}")
        return None

    return Scheme(
        weights.number,
        tiles[weights.strategy],
        zero_points=not weights.symmetric,
        input=_input_scheme(group.inputs, section) if group.inputs else None,
    )


def _input_scheme(inputs: Arguments, section: Section) -> InputScheme | None:
    """Return how a server quantizes a group's inputs. Note in `section` what can't be followed."""
    if not inputs.symmetric:
        section.refuse("zero points for its inputs")

    number = inputs.number
    match inputs.strategy, inputs.dynamic:
        case "tensor", False:
            return InputScheme(number, "static")
        case "tensor", True:
            return InputScheme(number, "call")
        case "token", True:
            return InputScheme(number, "token")

    size = inputs.group_size or 0
    if size > 0 and inputs.strategy == "tensor_group" and inputs.dynamic and number == "fp4":
        return InputScheme(number, "group", size, scale="e4m3")
    if size > 0 and inputs.strategy == "group" and inputs.dynamic is True:
        if number == "fp4":
            return InputScheme(number, "group", size, scale="e8m0")
        if "uint8" not in inputs.scale_dtype:
            return InputScheme(number, "group", size)
        if number == "fp8":
            return InputScheme(number, "group", size, scale="power_of_two")

    timing = "dynamic" if inputs.dynamic else "static"
    section.refuse(f"{timing} scales for its {number} inputs, per {inputs.strategy}")
    return None


def _describe(groups: list[Group]) -> str:
    """Name the groups' distinct schemes, such as `FP4 W4A4 + FP8 W8A8`."""
    names = []
    for group in groups:
        if group.weights:
            input_bits = group.inputs.bits if group.inputs else 16
            names.append(f"{group.weights.number.upper()} W{group.weights.bits}A{input_bits}")
    return " + ".join(dict.fromkeys(names)) or "float"
