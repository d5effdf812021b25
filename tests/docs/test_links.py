"""Whatever points into the manual, or out of it into the repository, arrives."""

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from nybble.models.families import ENCODERS, FAMILIES
from tests.docs.pages import PAGES, ROOT, anchors, links, names

SOURCES = ("src", "csrc", "benchmarks", "tests")


def target(page, link):
    path = urlsplit(link).path
    return os.path.normpath(Path(page).parent / path) if path else page


def resolves(path, anchor):
    return (ROOT / path).exists() and (not anchor or unquote(anchor) in anchors(path))


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_every_link_and_anchor_resolves(page):
    relative = [link for link in links(page) if not urlsplit(link).scheme]
    assert [link for link in relative if not resolves(target(page, link), urlsplit(link).fragment)] == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {"README.md"} <= {target("README.md", link) for link in links("README.md")}


def test_every_native_family_is_listed():
    """One head of each will do, since the table abbreviates the others."""
    listed = set(re.findall(r"`(\w+?)(?:For[A-Z]\w+|Model)`", (ROOT / "docs" / "models.md").read_text()))
    stems = {family.architecture.removesuffix("Model").partition("For")[0] for family in (*FAMILIES, *ENCODERS)}
    assert stems - listed == set()


def test_the_pages_that_the_code_names_exist():
    code = [path for top in SOURCES for path in (ROOT / top).rglob("*") if path.suffix in (".py", ".h", ".cpp", ".js")]
    files = [*code, *(ROOT / name for name in ("Makefile", "CMakeLists.txt", "pyproject.toml"))]
    named = {found for file in files for found in re.findall(r"\b(docs/[\w-]+\.md)#?([\w-]*)", file.read_text())}
    assert named
    assert [each for each in named if not resolves(*each)] == []


def test_the_files_that_the_pages_name_exist():
    """A page may leave out the folders above a file, as in `engine/scheduler.py`."""
    paths = [f"/{path.relative_to(ROOT)}{'/' * path.is_dir()}" for top in SOURCES for path in (ROOT / top).rglob("*")]
    paths += [f"/{top}/" for top in SOURCES]
    texts = {page: re.sub(r"(?s)```.*?```", "", (ROOT / page).read_text()) for page in PAGES}
    named = [
        (page, name)
        for page, text in texts.items()
        for name in names(text)
        if re.fullmatch(r"(\w+/)+|(\w+/)*\w+\.(py|h|c|cpp)", name)
    ]
    assert named
    assert [(page, name) for page, name in named if not any(path.endswith(f"/{name}") for path in paths)] == []
