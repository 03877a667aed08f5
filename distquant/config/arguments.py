"""Parse a command line into a validated config, and spell a config as a command line again."""

import argparse
import json
import shlex
from collections.abc import Collection
from dataclasses import MISSING, Field, asdict, fields
from decimal import Decimal
from typing import Any

from distquant import __version__, config
from distquant.config import usage
from distquant.config.choosing import NOT_FOR_CHOOSE, ChooseConfig, PrepareChooseConfig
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
    "choose": ChooseConfig,
    "report": config.ReportConfig,
    "convert": config.ConvertConfig,
    "inspect": config.InspectConfig,
    "verify": config.VerifyConfig,
}
# `prepare` takes the arguments of any of these commands.
PREPARED: dict[str, type] = {
    "quantize": config.PrepareConfig,
    "sweep": config.PrepareSweepConfig,
    "choose": PrepareChooseConfig,
}
# These commands inherit some options that they refuse.
REFUSED_OPTIONS: dict[type, tuple[str, ...]] = {
    config.SweepConfig: config.NOT_FOR_SWEEPS,
    ChooseConfig: NOT_FOR_CHOOSE,
}
# These stand for, or wrap, one of the commands above. Each parses its own arguments.
WRAPPERS = {
    "submit": "Run a command as a Slurm job or a Ray job.",
    "compat": "Take the flags of NVIDIA's, AMD's, Meta's or Tenstorrent's script.",
}


def parse_command(argv: list[str]) -> tuple[str, Any]:
    """Parse the arguments of one of the `COMMANDS`, and return its name and its config."""
    if prepares_another_command(argv):
        name, prepared = parse_command(argv[1:])
        return "prepare", config.group(prepared, PREPARED[name])

    flags = vars(build_parser().parse_args(argv))
    name = flags.pop("command")
    config_file = flags.pop("config", None)
    file_keys = read_config_file(config_file) if config_file else {}
    if "eval" in flags:
        flags["eval"] = _merge_eval_keys(flags["eval"], file_keys.get("eval"))

    kind = PREPARED[described_command(file_keys)] if name == "prepare" else COMMANDS[name]
    return name, parse_request(kind, file_keys, flags)


def prepares_another_command(argv: list[str]) -> bool:
    """Tell whether these arguments are `prepare` followed by a whole `sweep` or `choose`."""
    return argv[:2] in (["prepare", "sweep"], ["prepare", "choose"])


def described_command(keys: dict[str, Any]) -> str:
    """Return the command that a config's keys are for: `quantize`, `sweep` or `choose`."""
    if "gpu" in keys or "among" in keys:
        return "choose"
    if "grid" in keys or isinstance(keys.get("eval"), list):
        return "sweep"
    return "quantize"


def parse_request(kind: type[ConfigT], file: dict[str, Any], flags: dict[str, Any]) -> ConfigT:
    """Load the plugins that a user named, then validate their flags and config file as a `kind`.

    The plugins come first, since other options may name what they register. Nothing else loads
    them, so opening someone else's run never runs its code.
    """
    if issubclass(kind, config.PluginOptions):
        plugin_keys = {"plugin": (file | flags).get("plugin")}
        load_plugins(parse_options(config.PluginOptions, plugin_keys, {}).plugin)
    return parse_options(kind, file, flags)


def _merge_eval_keys(pairs: list[str], file_section: Any) -> dict[str, Any]:
    """Return the config file's `eval` section, overridden by each `--eval KEY=VALUE`."""
    keys: dict[str, Any] = {}
    for pair in pairs:
        typed_key, equals, value = pair.partition("=")
        if not equals:
            raise UserError(f"--eval can't be {pair!r}: give KEY=VALUE, such as data=test.jsonl.")
        # As with the flags themselves, some keys are repeated, and otherwise the last one wins.
        key = key_name(typed_key)
        if key in ("data", "text", "tasks"):
            keys.setdefault(key, []).append(value)
        else:
            keys[key] = value
    return file_section | keys if isinstance(file_section, dict) else keys


def as_command(name: str, options: Any, leave_out: Collection[str] = ()) -> str:
    """Spell a command for a shell, without the options that `leave_out` names.

    A sweep's grids and test texts have no flags, so a comment after the command gives them.
    """
    command = shlex.join(["distquant", *name.split(), *as_arguments(options, leave_out)])

    sections = {}
    for spec in fields(options):
        value = getattr(options, spec.name)
        is_empty_grid = value == ({},)
        if not _has_flag(spec) and not is_empty_grid:
            sections[spec.name] = value
    if not sections:
        return command
    return f"{command}  # with a --config of {json.dumps(sections, default=asdict)}"


def as_arguments(options: Any, leave_out: Collection[str] = ()) -> list[str]:
    """Return the arguments that a user would type after a command's name to get these options."""
    positionals: list[str] = []
    flags: list[str] = []
    for spec in fields(options):
        value = getattr(options, spec.name)
        if value in (None, spec.default) or spec.name in leave_out or not _has_flag(spec):
            continue
        if spec.metadata.get("positional"):
            for text in _spell_value(value):
                positionals.append(f"./{text}" if text.startswith("-") else text)
        else:
            flags += _spell_flag(spec, value)
    return positionals + flags


def _spell_flag(spec: Field[Any], value: Any) -> list[str]:
    """Return the arguments that give an option this value, repeating its flag as needed."""
    flag = spelling(spec)
    if spec.metadata.get("switch"):
        return [flag]

    texts = _spell_section(value) if spec.metadata.get("section") else _spell_value(value)
    arguments = []
    for text in texts:
        if text.startswith("-"):
            arguments.append(f"{flag}={text}")  # On its own, it would be taken for a flag.
        else:
            arguments += [flag, text]
    return arguments


def _spell_value(value: Any) -> list[str]:
    """Return a value as text, or each item of a tuple. A float is spelled with no exponent."""
    items = value if isinstance(value, tuple) else [value]
    return [
        f"{Decimal(str(item)).normalize():f}" if isinstance(item, float) else str(item)
        for item in items
    ]


def _spell_section(section: Any) -> list[str]:
    """Return `KEY=VALUE` for each of a section's options that is not at its default.

    One key is always given, so that a section of defaults is not taken for an absent one.
    """
    pairs = []
    for spec in fields(section):
        value = getattr(section, spec.name)
        if value != spec.default:
            pairs += [f"{spec.name}={text}" for text in _spell_value(value)]
    return pairs or [f"samples={section.samples}"]


def _has_flag(spec: Field[Any]) -> bool:
    """Return whether an option has a flag. A list of sections can be given only in a config."""
    return not (spec.metadata.get("section") and spec.metadata["repeated"])


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of the whole command line. It leaves every value as text."""
    parser = argparse.ArgumentParser(
        "distquant",
        description=usage.describe_with_examples(
            "Post-training quantization for LLMs at cluster scale.", usage.OVERVIEW_EXAMPLES
        ),
        epilog="`distquant COMMAND --help` gives a command's examples and options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"distquant {__version__}")

    commands = parser.add_subparsers(
        title="Commands", dest="command", required=True, metavar="COMMAND"
    )
    for name, kind in COMMANDS.items():
        opening = usage.USAGES[name]
        command = commands.add_parser(
            name,
            help=kind.__doc__,
            usage=f"distquant {name} {opening.synopsis} [OPTIONS]",
            description=usage.describe_with_examples(str(kind.__doc__), opening.examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            add_help=False,  # The flag is added to a group, since its own would be listed first.
            argument_default=argparse.SUPPRESS,  # An absent flag leaves the config file's value.
            allow_abbrev=False,  # An abbreviation would break when a later release adds a flag.
        )
        _add_options(command, kind, opening.common)
    for name, description in WRAPPERS.items():
        commands.add_parser(name, help=description)
    return parser


def _add_options(command: argparse.ArgumentParser, kind: type, common: tuple[str, ...]) -> None:
    """Add the options of the config class `kind` to a parser, in the groups that --help shows."""
    groups = {title: command.add_argument_group(title) for title in usage.GROUP_ORDER}
    specs = {spec.name: spec for spec in fields(kind) if _has_flag(spec)}
    for name in REFUSED_OPTIONS.get(kind, ()):
        # The flag is hidden but still parsed, so that the refusal can say why.
        flag = spelling(specs.pop(name))
        command.add_argument(flag, nargs="?", const="on", help=argparse.SUPPRESS)

    for name in common:
        if name == "config":
            _add_config_option(groups[usage.COMMON_GROUP], kind)
        else:
            _add_option(groups[usage.COMMON_GROUP], specs.pop(name))
    for name, spec in specs.items():
        _add_option(groups[usage.group_title(kind, name)], spec)
    groups[usage.OTHER_GROUP].add_argument(
        "-h", "--help", action="help", help="print this help and exit"
    )


def _add_config_option(group: Any, kind: type) -> None:
    """Add `--config`, which a sweep also takes as its first argument."""
    if kind is config.SweepConfig:
        help_text = "the YAML file with the sweep's `grid`, its `eval` texts and any other options"
        group.add_argument("config", nargs="?", metavar="CONFIG", help=help_text)
    help_text = "read options from this YAML file; flags override it"
    group.add_argument("--config", metavar="FILE", help=help_text)


def _add_option(group: Any, spec: Field[Any]) -> None:
    """Add one dataclass field to a group of arguments, with its default after its help."""
    metadata = spec.metadata
    help_text = metadata["help"]
    default = ", ".join(spec.default) if isinstance(spec.default, tuple) else spec.default
    if default and default is not MISSING:
        help_text += f" (default: {default})"

    if metadata.get("positional"):
        # Even a required argument may be absent here, since the config file may give it.
        count = "*" if metadata.get("repeated") else "?"
        group.add_argument(spec.name, nargs=count, metavar=metadata["metavar"], help=help_text)
    elif metadata.get("several"):
        metavar = metadata["metavar"]
        group.add_argument(
            spelling(spec), action="extend", nargs="+", metavar=metavar, help=help_text
        )
    elif metadata.get("switch"):
        group.add_argument(spelling(spec), action="store_const", const="true", help=help_text)
    else:
        action = "append" if metadata.get("repeated") or metadata.get("section") else "store"
        group.add_argument(
            spelling(spec), action=action, metavar=metadata["metavar"], help=help_text
        )
