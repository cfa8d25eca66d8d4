"""The README's commands run, and the manual's links lead somewhere."""

import json
import re
import shlex
import shutil

import pytest

from epautotune.cli.main import COMMANDS
from tests.support.command import epautotune
from tests.support.deep_ep_env import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def readme_commands():
    blocks = re.findall(r"```sh\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    commands = [shlex.split(part, comments=True) for block in blocks for part in re.split(r"&&|\n", block)]
    return [command[1:] for command in commands if command[:1] == ["epautotune"]]


def test_the_readmes_commands_run_and_the_demo_learns(tmp_path):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    commands = readme_commands()
    assert {"tune", "train", "plan", "report"} <= {command[0] for command in commands}
    for command in commands:
        epautotune(*command, *(["--metrics", "metrics.jsonl"] if command[0] == "train" else []), cwd=tmp_path)
    assert json.loads((tmp_path / "tuned.json").read_text())["trials"]
    losses = [json.loads(line)["loss"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert max(losses[-3:]) < 0.7 * losses[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_that_exist(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_page_and_command_is_listed():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
    assert [name for name in COMMANDS if f"| `{name} " not in (ROOT / "docs" / "commands.md").read_text()] == []
