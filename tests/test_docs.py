import re
from pathlib import Path

import pytest
from typer.main import get_command

from extractlab.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    targets = [(page.parent / (file or page.name), anchor) for file, anchor in links]
    assert [path for path, _ in targets if not path.exists()] == []
    assert [(path.name, anchor) for path, anchor in targets if anchor and anchor not in anchors(path)] == []


def test_the_reference_lists_exactly_the_commands_and_their_flags():
    usage = (ROOT / "docs/reference.md").read_text().split("```")[1]
    commands = get_command(app).commands
    leaves = [leaf for each in commands.values() for leaf in getattr(each, "commands", {"": each}).values()]
    flags = {flag for command in leaves for option in command.params for flag in option.opts}
    assert set(re.findall(r"^extractlab (\w+)", usage, re.MULTILINE)) == set(commands)
    assert set(re.findall(r"--[\w-]+", usage)) == {flag for flag in flags if flag.startswith("--")}
