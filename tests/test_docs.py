"""The manual's links lead somewhere. test_install.py follows the README."""

import re

import pytest

import epautotune
from epautotune.cli.main import COMMANDS
from tests.support.deep_ep_env import ROOT

USERS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CONTRIBUTORS = sorted(ROOT.glob("docs/contributing/*.md"))  # README.md sorts first
PAGES = [*USERS, *CONTRIBUTORS, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("tests/*/README.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings_that_exist(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("pages", [USERS, CONTRIBUTORS], ids=["users", "contributors"])
def test_every_page_is_listed(pages):
    index, *others = pages
    assert [page for page in others if f"({page.relative_to(index.parent)})" not in index.read_text()] == []


def test_every_command_and_name_is_listed():
    page = (ROOT / "docs/commands.md").read_text()
    assert [
        name for name in (*COMMANDS, *epautotune.__all__) if not re.search(rf"(?m)^[^|]*`{name}\b.* \| ", page)
    ] == []
