"""The docs' links lead somewhere, and their commands parse."""

import re
import shlex

import pytest
from helpers import ROOT

from distquant.config.arguments import COMMANDS, parse_command

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)


def test_commands_parse(monkeypatch):
    monkeypatch.chdir(ROOT)
    pages = (page for page in PAGES if page.name != "shipping.md")  # another test runs its commands
    text = "\n".join(page.read_text() for page in pages).replace("\\\n", " ")
    lines = [
        line
        for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
        for line in block.splitlines()
    ]
    commands = [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("distquant ")
    ]
    commands = [words[words.index("--") + 1 :] if "--" in words else words for words in commands]
    parsed = [parse_command(words)[0] for words in commands if words[0] in COMMANDS]
    assert len(parsed) > 10
