"""From a command line to a command's validated config."""

import argparse
import json
import shlex
from collections.abc import Collection
from dataclasses import MISSING, Field, asdict, fields
from decimal import Decimal
from typing import Any

from distquant import __version__, config
from distquant.config.files import key_name, read_config_file
from distquant.config.options import ConfigT, parse_options, spelling
from distquant.config.plugins import load_plugins
from distquant.errors import UserError

COMMANDS: dict[str, type] = {
    "quantize": config.QuantizeConfig,
    "prepare": config.PrepareConfig,
    "export": config.ExportConfig,
    "eval": config.EvalConfig,
    "sweep": config.SweepConfig,
    "report": config.ReportConfig,
    "convert": config.ConvertConfig,
    "inspect": config.InspectConfig,
    "verify": config.VerifyConfig,
}
# These stand for, or wrap, one of the commands above. Each parses its own arguments.
WRAPPERS = {
    "submit": "Run a command as a Slurm job or a Ray job.",
    "compat": "Take the flags of NVIDIA's, AMD's, Meta's or Tenstorrent's script.",
}


def parse_command(argv: list[str]) -> tuple[str, Any]:
    """The name and the validated config of one of `COMMANDS`."""
    if argv[:2] == ["prepare", "sweep"]:
        swept = parse_command(argv[1:])[1]
        return "prepare", config.group(swept, config.PrepareSweepConfig)
    flags = vars(build_parser().parse_args(argv))
    name, config_file = flags.pop("command"), flags.pop("config", None)
    file = read_config_file(config_file) if config_file else {}
    if "eval" in flags:
        flags["eval"] = _section_keys(flags["eval"], file.get("eval"))
    is_sweep = name == "prepare" and ("grid" in file or isinstance(file.get("eval"), list))
    kind = config.PrepareSweepConfig if is_sweep else COMMANDS[name]
    return name, parse_request(kind, file, flags)


def parse_request(kind: type[ConfigT], file: dict[str, Any], flags: dict[str, Any]) -> ConfigT:
    """Validate what the user has passed to a command. Only this loads plugins, and it does so
    first, since other options may name what they register."""
    if issubclass(kind, config.PluginOptions):
        named = {"plugin": (file | flags).get("plugin")}
        load_plugins(parse_options(config.PluginOptions, named, {}).plugin)
    return parse_options(kind, file, flags)


def _section_keys(pairs: list[str], in_the_file: Any) -> dict[str, Any]:
    """The keys that `--eval KEY=VALUE` gives, over those of the config's section."""
    values: dict[str, list[str]] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise UserError(f"--eval can't be {pair!r}: give KEY=VALUE, such as data=test.jsonl.")
        values.setdefault(key_name(key), []).append(value)
    # As with the flags themselves, `data` is repeated to mix, and otherwise the last one wins.
    keys = {key: each if key == "data" else each[-1] for key, each in values.items()}
    return in_the_file | keys if isinstance(in_the_file, dict) else keys


def as_arguments(options: Any, leave_out: Collection[str] = ()) -> list[str]:
    """What a user would type for these options, after the command's name."""
    places: list[str] = []
    words: list[str] = []
    for spec in fields(options):
        value = getattr(options, spec.name)
        if value in (None, spec.default) or spec.name in leave_out or not _has_flag(spec):
            continue
        if spec.metadata.get("positional"):
            places += [f"./{text}" if text.startswith("-") else text for text in _typed(value)]
        elif spec.metadata.get("switch"):
            words.append(spelling(spec))
        else:
            for text in _typed_section(value) if spec.metadata.get("section") else _typed(value):
                pair = [spelling(spec), text]
                words += ["=".join(pair)] if text.startswith("-") else pair
    return places + words


def _typed(value: Any) -> list[str]:
    """One text for each time that the flag is given. A number keeps all its digits."""
    values = value if isinstance(value, tuple) else [value]
    return [f"{Decimal(str(v)).normalize():f}" if isinstance(v, float) else str(v) for v in values]


def _typed_section(section: Any) -> list[str]:
    """It always names the data, since the section's absence means something else."""
    return [
        f"{spec.name}={text}"
        for spec in fields(section)
        if spec.name == "data" or getattr(section, spec.name) != spec.default
        for text in _typed(getattr(section, spec.name))
    ]


def _has_flag(spec: Field[Any]) -> bool:
    return not (spec.metadata.get("section") and spec.metadata["repeated"])


def as_command(name: str, options: Any, leave_out: Collection[str] = ()) -> str:
    """Spell a command for a shell. A sweep's grids and texts have no flags, so a comment gives
    them."""
    command = shlex.join(["distquant", *name.split(), *as_arguments(options, leave_out)])
    sections = {s.name: getattr(options, s.name) for s in fields(options) if not _has_flag(s)}
    given = {key: value for key, value in sections.items() if value != ({},)}
    if not given:
        return command
    return f"{command}  # with a --config of {json.dumps(given, default=asdict)}"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "distquant", description="Post-training quantization for LLMs at cluster scale."
    )
    parser.add_argument("--version", action="version", version=f"distquant {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, kind in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=kind.__doc__,
            description=kind.__doc__,
            argument_default=argparse.SUPPRESS,  # an absent flag leaves the config file's value
            allow_abbrev=False,  # an abbreviation would break when a later release adds a flag
        )
        if kind is config.SweepConfig:
            command.add_argument(
                "config", nargs="?", metavar="CONFIG", help="YAML with `grid` and `eval`"
            )
        command.add_argument("--config", metavar="FILE", help="YAML of these options; flags win")
        sections: dict[str, Any] = {}
        for base in (base for base in kind.__mro__ if base in config.SECTIONS):
            section = command.add_argument_group(config.SECTIONS[base])
            sections |= dict.fromkeys(getattr(base, "__dataclass_fields__", ()), section)
        for spec in fields(kind):
            if kind is config.SweepConfig and spec.name in config.NOT_FOR_SWEEPS:
                # It is parsed all the same, so that the refusal can say why.
                command.add_argument(spelling(spec), nargs="?", const="on", help=argparse.SUPPRESS)
            elif _has_flag(spec):
                _add_option(sections.get(spec.name, command), spec)
    for name, description in WRAPPERS.items():
        commands.add_parser(name, help=description)
    return parser


def _add_option(section: Any, spec: Field[Any]) -> None:
    about = spec.metadata
    default = ", ".join(spec.default) if isinstance(spec.default, tuple) else spec.default
    text = about["help"] + (f" (default: {default})" if default and default is not MISSING else "")
    if about.get("positional"):
        count = "*" if about.get("repeated") else "?"
        section.add_argument(spec.name, nargs=count, metavar=about["metavar"], help=text)
    elif about.get("switch"):
        section.add_argument(spelling(spec), action="store_const", const="true", help=text)
    else:
        action = "append" if about.get("repeated") or about.get("section") else "store"
        section.add_argument(spelling(spec), action=action, metavar=about["metavar"], help=text)
