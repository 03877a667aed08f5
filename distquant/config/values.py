"""Parsers for what a user types as an option's value: sizes, targets, patterns and data sources."""

import re
from collections.abc import Collection
from dataclasses import MISSING, dataclass, fields
from typing import Any

from distquant.config.files import key_name
from distquant.config.options import (
    data_path,
    integer,
    one_of,
    option,
    parse_options,
    path,
    spelled_name,
)
from distquant.errors import UserError
from distquant.quant.plan import RECIPES

# Each target maps to its default recipe.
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
    "gguf": "q4_k_m",
    "imatrix": "float",
}

MAX_SOURCES = 1000
MAX_PATTERNS = 1000
MAX_TEXTS = 100
MAX_TASKS = 1000

_SIZE = re.compile(r"(?P<number>\d+(?:\.\d+)?) ?(?:(?P<prefix>[kmgt])(?P<binary>i?)b?|b?)")
_PREFIX_POWERS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}
_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
_LARGEST_NUMBER = 1e12


def _is_plain_number(text: str) -> bool:
    """Return whether text is digits with at most one point, and no sign or exponent."""
    return text.replace(".", "", 1).isdecimal()


def parse_alpha(text: str) -> float | str:
    """Parse a smoothing strength, which is `auto` or a number from 0 to 1."""
    if text.lower() == "auto":
        return "auto"
    if not (_is_plain_number(text) and float(text) <= 1):
        raise ValueError("give auto, or a number from 0 to 1 such as 0.5")
    return float(text)


def parse_share(text: str) -> float:
    """Parse a share above 0 and up to 1, which may also be typed as a percentage."""
    number = text.removesuffix("%").strip()
    share = float(number) / (100 if "%" in text else 1) if _is_plain_number(number) else 0
    if not 0 < share <= 1:
        raise ValueError("give a share up to 1, such as 0.99 or 99%")
    return share


def parse_seconds(text: str) -> float:
    """Parse a number of seconds, which may be zero or have a fraction."""
    if not _is_plain_number(text):
        raise ValueError("give a number of seconds")
    return float(text)


def parse_positive(text: str) -> float:
    """Parse a number above zero, which may have an exponent."""
    if not (_NUMBER.fullmatch(text) and 0 < float(text) <= _LARGEST_NUMBER):
        raise ValueError("give a positive number, such as 3 or 0.25")
    return float(text)


def parse_size(text: str) -> int:
    """Parse a size such as `800MB` or `4.5GiB` into bytes."""
    size = _SIZE.fullmatch(text.lower())
    if not size:
        raise ValueError("give a size such as 800MB or 4.5GB")
    base = 1024 if size["binary"] else 1000
    return int(float(size["number"]) * base ** _PREFIX_POWERS[size["prefix"]])


def ray_address(text: str) -> str:
    """Parse a Ray cluster's address, and refuse one with a password in it."""
    if "@" in text:
        # A ValueError's message would quote the address, and the password would reach a log.
        raise UserError("A Ray address takes no user or password. Give the head's HOST:PORT.")
    return text


def parse_part(text: str) -> str:
    """Parse `I/N`, which names one of N parts of a sweep, into its tidy spelling."""
    match = re.fullmatch(r"(\d{1,6}) */ *(\d{1,6})", text)
    if match:
        part = int(match[1])
        parts = int(match[2])
        if 1 <= part <= parts:
            return f"{part}/{parts}"
    raise ValueError("give a part and the number of parts, from 1/N to N/N")


def parse_bits(text: str) -> int:
    """Parse a width of 4 or 8 bits."""
    return int(one_of(text, ("4", "8")))


def parse_target(text: str) -> str:
    """Parse `TARGET` or `TARGET:RECIPE` into its tidy spelling."""
    typed_target, colon, typed_recipe = text.partition(":")
    target = one_of(typed_target.strip(), TARGETS)
    if not colon:
        return target
    return f"{target}:{one_of(typed_recipe.strip(), RECIPES)}"


def parse_layers(given: Any) -> tuple[str, ...]:
    """Parse the value of `--layers` into strings of the form `PATTERN=RECIPE`.

    A config may also give the patterns as keys, with their recipes as values. `none` adds nothing.
    """
    settings = given if isinstance(given, list) else [given]
    pairs: list[tuple[str, Any]] = []
    for setting in settings:
        is_none = isinstance(setting, str) and setting.strip().lower() == "none"
        if isinstance(setting, dict):
            pairs += setting.items()
        elif not is_none:
            pattern, _, recipe = str(setting).rpartition("=")
            pairs.append((pattern, recipe))
    if len(pairs) > MAX_PATTERNS:
        raise UserError(f"--layers has {len(pairs):,} patterns. Give {MAX_PATTERNS:,} at most.")
    return tuple(_spell_layer_setting(pattern, recipe) for pattern, recipe in pairs)


def _spell_layer_setting(pattern: str, typed_recipe: Any) -> str:
    """Return `PATTERN=RECIPE` in its tidy spelling. Refuse a blank pattern or an unknown recipe."""
    recipe = spelled_name(str(typed_recipe).strip(), RECIPES)
    if not pattern.strip() or recipe is None:
        typed = f"{pattern}={typed_recipe}".removeprefix("=")
        raise UserError(
            f"--layers can't be {typed!r}: give PATTERN=RECIPE, such as self_attn=fp8, with "
            f"one of {', '.join(RECIPES)}."
        )
    return f"{pattern.strip()}={recipe}"


@dataclass(frozen=True, kw_only=True)
class DataSource:
    """One source in a mix of data. What it leaves unset comes from the command's own options."""

    data: str = option(MISSING, data_path, "NAME|PATH", "the hub data set, file or folder to read")
    weight: float = option(1.0, parse_positive, "W", "the source's relative share of the samples")
    split: str | None = option(None, str, "NAME", "the source's own --split")
    data_config: str | None = option(None, str, "NAME", "the source's own --data-config")
    column: str | None = option(None, str, "NAME", "the source's own --column")

    def __str__(self) -> str:
        """Spell the source as it is typed after --data."""
        settings = {key: value for key, value in vars(self).items() if value and key != "data"}
        settings["weight"] = f"{self.weight:g}"
        pairs = [f"{key}={value}" for key, value in settings.items()]
        return ",".join([self.data, *pairs])


SOURCE_KEYS = tuple(spec.name for spec in fields(DataSource))


def source_keys(text: str, known: Collection[str] = SOURCE_KEYS) -> dict[str, Any]:
    """Split `NAME,weight=3,split=test` into its keys, with NAME as `data`.

    Settings are taken from the end. A comma that starts no new setting belongs to the name.
    """
    name = text
    settings: dict[str, Any] = {}
    while "," in name:
        before, _, setting = name.rpartition(",")
        typed_key, equals, value = setting.partition("=")
        key = key_name(typed_key)
        if not equals or key not in known or key == "data" or key in settings:
            break
        settings[key] = value
        name = before
    return {"data": name, **settings}


def _parse_data(given: Any) -> str | tuple[DataSource, ...]:
    """Parse the value of `--data`. A single source with no settings stays a plain name."""
    entries = given if isinstance(given, list) else [given]
    if not 0 < len(entries) <= MAX_SOURCES:
        raise UserError(f"`data` has {len(entries):,} sources. Give from 1 to {MAX_SOURCES:,}.")

    sources = tuple(_parse_source(entry) for entry in entries)
    first_name = sources[0].data
    if sources == (DataSource(data=first_name),):
        return first_name
    return sources


def _parse_source(entry: Any) -> DataSource:
    """Parse one source, given as `NAME,weight=3` or as a mapping of the same keys."""
    keys = source_keys(entry) if isinstance(entry, str) else entry
    if not (isinstance(keys, dict) and "data" in keys):
        raise UserError("Each source in `data` is a name, or keys such as {data: NAME, weight: 3}.")
    try:
        return parse_options(DataSource, keys, {})
    except UserError as error:
        # The message names the option by its flag, and there is no --weight.
        raise UserError(str(error).replace("--weight", "A source's `weight`", 1)) from None


@dataclass(frozen=True, kw_only=True)
class OwnText:
    """A test text with a row of its own. What it leaves unset comes from the command's options."""

    data: str = option(MISSING, data_path, "NAME|PATH", "the hub data set, file or folder to read")
    split: str | None = option(None, str, "NAME", "the text's own --split")
    data_config: str | None = option(None, str, "NAME", "the text's own --data-config")
    column: str | None = option(None, str, "NAME", "the text's own --column")
    samples: int | None = option(None, integer(1, 10**6), "N", "the text's own --samples")
    seq_len: int | None = option(None, integer(2, 10**6), "N", "the text's own --seq-len")
    max_kl: float | None = option(None, parse_positive, "X", "the text's own --max-kl")
    max_p99_kl: float | None = option(None, parse_positive, "X", "the text's own --max-p99-kl")

    def __str__(self) -> str:
        """Spell the text as it is typed after --text."""
        settings = {key: value for key, value in vars(self).items() if value and key != "data"}
        return ",".join([self.data, *(f"{key}={value}" for key, value in settings.items())])


def parse_own_texts(given: Any) -> tuple[OwnText, ...]:
    """Parse the values of `--text`. Each is `NAME,max_kl=0.05`, or a mapping of the same keys."""
    entries = given if isinstance(given, list) else [given]
    if len(entries) > MAX_TEXTS:
        raise UserError(f"`text` has {len(entries):,} texts. Give {MAX_TEXTS} at most.")
    known = [spec.name for spec in fields(OwnText)]
    texts = []
    for entry in entries:
        keys = source_keys(entry, known) if isinstance(entry, str) else entry
        if not (isinstance(keys, dict) and "data" in keys):
            raise UserError("Each `text` is a name, or keys such as {data: NAME, max_kl: 0.05}.")
        texts.append(parse_options(OwnText, keys, {}))
    return tuple(texts)


def parse_tasks(given: Any) -> tuple[str, ...]:
    """Parse the values of `--tasks`. As in lm-eval, commas may separate the names too."""
    entries = given if isinstance(given, list) else [given]
    if not all(isinstance(entry, str) for entry in entries):
        raise UserError("`tasks` is a list of lm-eval's names, or of paths to tasks' YAML files.")
    names = [path(name.strip()) for entry in entries for name in entry.split(",") if name.strip()]
    if entries and not 0 < len(names) <= MAX_TASKS:
        raise UserError(f"`tasks` has {len(names):,} names. Give from 1 to {MAX_TASKS:,}.")
    return tuple(dict.fromkeys(names))


def data_option(default: str | None, verb: str, default_help: str = "") -> Any:
    """Declare the option `--data`. Its help opens with `verb`, which says what the text is for."""
    help_text = (
        f"{verb} on this text: a file, a folder, a hub data set, or one of cnn_dailymail, pileval "
        "and wikitext; repeat to mix several" + default_help
    )
    metavar = "NAME|PATH[,weight=W]"
    return option(default, _parse_data, metavar, help_text, repeated=True, parses_structure=True)
