"""The manual's code runs, and its links lead somewhere."""

import re
import shlex
import shutil
import sys
import types

import pytest

import lazyclip
from lazyclip.cli import main
from tests.numbered import TESTS

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    local = [line for line in lines if line.startswith("lazyclip ") and "://" not in line]
    return [shlex.split(line, comments=True)[1:] for line in local]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") or commands(p)], ids=lambda p: p.name
)
def test_the_code_runs(page, episodes, tmp_path, monkeypatch):
    for number, path in enumerate(episodes):
        shutil.copy(path, tmp_path / f"ep{number}.mp4")
    shutil.copytree(TESTS / "data" / "lerobot" / "v30", tmp_path / "dataset")
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)

    for code in blocks(page, "python"):
        exec(compile(code, str(page), "exec"), vars(module))
    for command in commands(page):
        assert main(command) == 0, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    for page in set(PAGES[1:]) - {ROOT / "docs" / "index.md"}:
        assert f"({page.relative_to(ROOT).as_posix()})" in PAGES[0].read_text()


def test_every_public_name_has_a_docstring_for_the_reference():
    for module in lazyclip, lazyclip.sampling, lazyclip.distributed:
        assert all(getattr(module, name).__doc__ for name in module.__all__)
