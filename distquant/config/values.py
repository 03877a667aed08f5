"""From what a user types to an option's value: sizes, targets, patterns and sources of data."""

import re
from dataclasses import MISSING, dataclass, fields
from typing import Any

from distquant.config.files import key_name
from distquant.config.options import data_path, one_of, option, parse_options
from distquant.errors import UserError
from distquant.quant.plan import RECIPES

# Target -> its default recipe.
TARGETS = {
    "hf": "fp8",
    "modelopt": "fp8",
    "tensorrt-llm": "fp8",
    "ryzen-ai": "w4",
    "npz": "int8-npu",
    "meta": "float",
    "meta-chunks": "float",
    "mediapipe": "int8",
    "mediapipe-bins": "w8",
}

MAX_SOURCES = 1000
MAX_PATTERNS = 1000


def parse_alpha(text: str) -> float | str:
    if text.lower() == "auto":
        return "auto"
    if not (text.replace(".", "", 1).isdecimal() and float(text) <= 1):
        raise ValueError("give auto, or a number from 0 to 1 such as 0.5")
    return float(text)


def parse_seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal():
        raise ValueError("give a number of seconds")
    return float(text)


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?)b?|b?)", text.lower())
    if not match:
        raise ValueError("give a size such as 800MB or 4.5GB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def ray_address(text: str) -> str:
    """The refusal leaves the address out, so that a password reaches no log or saved config."""
    if "@" in text:
        raise UserError("A Ray address takes no user or password. Give the head's HOST:PORT.")
    return text


def parse_part(text: str) -> str:
    match = re.fullmatch(r"(\d{1,6}) */ *(\d{1,6})", text)
    if not (match and 1 <= int(match[1]) <= int(match[2])):
        raise ValueError("give a part and the number of parts, from 1/N to N/N")
    return f"{int(match[1])}/{int(match[2])}"


def parse_bits(text: str) -> int:
    return int(one_of(text, ("4", "8")))


def parse_target(text: str) -> str:
    target, colon, recipe = (part.strip() for part in text.partition(":"))
    return one_of(target, TARGETS) + (f":{one_of(recipe, RECIPES)}" if colon else "")


def parse_layers(given: Any) -> tuple[str, ...]:
    """Each as `PATTERN=RECIPE`. A config may also give them as keys and values."""
    settings = given if isinstance(given, list) else [given]
    pairs: list[tuple[str, ...]] = []
    for setting in settings:
        if isinstance(setting, dict):
            pairs += setting.items()
        elif not (isinstance(setting, str) and setting.strip().lower() == "none"):
            pairs.append(str(setting).rpartition("=")[::2])
    if len(pairs) > MAX_PATTERNS:
        raise UserError(f"--layers has {len(pairs):,} patterns. Give {MAX_PATTERNS:,} at most.")
    for pattern, recipe in pairs:
        if not pattern.strip() or str(recipe).strip().lower().replace("_", "-") not in RECIPES:
            typed = f"{pattern}={recipe}".removeprefix("=")
            raise UserError(
                f"--layers can't be {typed!r}: give PATTERN=RECIPE, such as self_attn=fp8, with "
                f"one of {', '.join(RECIPES)}."
            )
    return tuple(f"{pattern.strip()}={one_of(name.strip(), RECIPES)}" for pattern, name in pairs)


def parse_positive(text: str) -> float:
    if not (re.fullmatch(r"(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", text) and 0 < float(text) <= 1e12):
        raise ValueError("give a positive number, such as 3 or 0.25")
    return float(text)


@dataclass(frozen=True, kw_only=True)
class DataSource:
    """One source of a mix. What it leaves unset comes from the command's own options."""

    data: str = option(MISSING, data_path, "NAME|PATH", "a hub data set, a file or a folder")
    weight: float = option(
        1.0, parse_positive, "W", "its share of the samples, against the others'"
    )
    split: str | None = option(None, str, "NAME", "as --split")
    data_config: str | None = option(None, str, "NAME", "as --data-config")
    column: str | None = option(None, str, "NAME", "as --column")

    def __str__(self) -> str:
        """As it is typed after --data."""
        own = {key: value for key, value in vars(self).items() if value and key != "data"}
        own["weight"] = f"{self.weight:g}"
        return ",".join([self.data, *(f"{key}={value}" for key, value in own.items())])


SOURCE_KEYS = tuple(spec.name for spec in fields(DataSource))


def source_keys(text: str) -> dict[str, Any]:
    """The keys of `NAME,weight=3,split=test`. Any other comma belongs to the name."""
    keys: dict[str, Any] = {}
    while "," in text:
        name, _, setting = text.rpartition(",")
        typed, equals, value = setting.partition("=")
        if not equals or key_name(typed) not in set(SOURCE_KEYS) - {"data", *keys}:
            break
        text, keys[key_name(typed)] = name, value
    return {"data": text, **keys}


def _data(given: Any) -> str | tuple[DataSource, ...]:
    """One source with no settings stays a plain name. Anything else becomes `DataSource`s."""
    entries = given if isinstance(given, list) else [given]
    if not 0 < len(entries) <= MAX_SOURCES:
        raise UserError(f"`data` has {len(entries):,} sources. Give from 1 to {MAX_SOURCES:,}.")
    sources = []
    for entry in entries:
        keys = source_keys(entry) if isinstance(entry, str) else entry
        if not (isinstance(keys, dict) and "data" in keys):
            raise UserError(
                "Each source in `data` is a name, or keys such as {data: NAME, weight: 3}."
            )
        try:
            sources.append(parse_options(DataSource, keys, {}))
        except UserError as error:
            raise UserError(str(error).replace("--weight", "A source's `weight`", 1)) from None
    only_a_name = sources == [DataSource(data=sources[0].data)]
    return sources[0].data if only_a_name else tuple(sources)


def data_option(default: str) -> Any:
    about = "cnn_dailymail, pileval, wikitext, a hub data set, a file or a folder; repeat to mix"
    return option(default, _data, "NAME|PATH[,weight=W]", about, repeated=True, whole=True)
