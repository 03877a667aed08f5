"""Each command's --help opens with examples that parse, and lists its options in a useful order."""

import re
import shlex
from dataclasses import fields

import pytest
from helpers import ROOT

from distquant.config import LayoutOptions
from distquant.config.arguments import COMMANDS, REFUSED_OPTIONS, parse_command
from distquant.config.options import spelling

HEADINGS = [
    "Examples",
    "Common options",
    "Data",
    "Number formats and rounding",
    "Workers",
    "Other options",
    "Options of single targets",
]


@pytest.fixture
def help_of(capsys):
    """`help_of("quantize")` returns the text under each heading of that command's help."""

    def help_of(*command):
        with pytest.raises(SystemExit):
            parse_command([*command, "--help"])
        parts = re.split(r"^(\w[\w ]*):\n", capsys.readouterr().out, flags=re.MULTILINE)
        return dict(zip(parts[1::2], parts[2::2], strict=True))

    return help_of


def listed_options(text):
    return re.findall(r"^  (?:-h, )?(--[\w-]+|[A-Z]+)", text, re.MULTILINE)


def test_examples_come_first_and_the_flags_of_single_targets_last(help_of):
    assert list(help_of("quantize")) == HEADINGS
    target_flags = [spelling(spec) for spec in fields(LayoutOptions)]
    for command, kind in COMMANDS.items():
        sections = help_of(command)
        assert list(sections) == [heading for heading in HEADINGS if heading in sections]
        assert list(sections)[:2] == ["Examples", "Common options"]
        assert 0 < len(listed_options(sections["Common options"])) <= 12
        if issubclass(kind, LayoutOptions):
            assert listed_options(sections[HEADINGS[-1]]) == target_flags


def test_a_first_job_needs_only_the_common_options(help_of):
    common = listed_options(help_of("quantize")["Common options"])
    assert common[:5] == ["MODEL", "--out", "--recipe", "--export", "--data"]


def test_every_option_is_listed_with_a_whole_phrase(help_of):
    for command, kind in COMMANDS.items():
        listed = listed_options("".join(help_of(command).values()))
        hidden = REFUSED_OPTIONS.get(kind, ()) + (("grid", "eval") if command == "sweep" else ())
        for spec in fields(kind):
            if spec.name in hidden:
                continue
            assert listed.count(spelling(spec)) == 1, (command, spec.name)
            phrase = spec.metadata["help"].partition(" (default")[0]
            assert len(phrase.split()) >= 4, (command, spec.name)


def test_the_examples_parse(help_of, monkeypatch):
    monkeypatch.chdir(ROOT)
    for command in ([], *([name] for name in COMMANDS)):
        examples = re.findall(r"^  distquant (.*)", help_of(*command)["Examples"], re.MULTILINE)
        assert len(examples) >= 2
        for example in examples:
            name, _ = parse_command(shlex.split(example))
            assert command in ([], [name])
