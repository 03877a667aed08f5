"""The docs' links lead somewhere, and their commands parse."""

import re
import shlex
from unittest.mock import patch

import pytest
from helpers import ROOT

from distquant.config.arguments import COMMANDS, parse_command
from distquant.quant.numbers import ROUNDING_METHODS

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def anchors(page):
    """Return the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            assert anchor in anchors(target), (file, anchor)


def documented_commands(page):
    """Yield the arguments of each distquant command in a page's shell blocks."""
    text = page.read_text().replace("\\\n", " ")
    for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL):
        for line in block.splitlines():
            if not line.startswith("distquant "):
                continue
            arguments = shlex.split(line, comments=True)[1:]
            if "--" in arguments:  # `submit` wraps the command that follows.
                arguments = arguments[arguments.index("--") + 1 :]
            yield arguments


def test_commands_parse(monkeypatch):
    monkeypatch.chdir(ROOT)
    parsed = 0
    for page in PAGES:
        if page.name == "shipping.md":  # Another test runs this page's commands.
            continue
        for arguments in documented_commands(page):
            if arguments[0] in COMMANDS and "--help" not in arguments:
                with patch.dict(ROUNDING_METHODS):  # A command's plugin may register one.
                    parse_command(arguments)
                parsed += 1
    assert parsed > 10
