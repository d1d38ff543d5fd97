"""Links lead somewhere, and every page can be found."""

import os
import re

import pytest
from docs.pages import PAGES, ROOT, anchors, links


def targets(page):
    """Each link within the project, as a path from its root and an anchor."""
    for link in links(page):
        if not link.startswith("https://"):
            path, _, anchor = link.partition("#")
            target = (ROOT / page).parent / path if path else ROOT / page
            yield os.path.relpath(target, ROOT).replace(os.sep, "/"), anchor


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in targets(page)
        if not (ROOT / path).exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {path for path, _ in targets("README.md")} == {"README.md"}


def test_every_picture_is_shown():
    pictures = {path for path in (ROOT / "docs").rglob("*") if path.suffix in (".png", ".svg")}
    assert pictures - {ROOT / path for page in PAGES for path, _ in targets(page)} == set()


def test_pages_that_code_mentions_exist():
    files = [ROOT / "Makefile"]
    for folder in ("src", "examples", "benchmarks"):
        files += [*(ROOT / folder).rglob("*.py"), *(ROOT / folder).rglob("*.toml")]
    text = "\n".join(file.read_text("utf-8") for file in files)
    mentioned = set(re.findall(r"\bdocs/[\w/-]+\.md", text))
    assert mentioned and mentioned <= set(PAGES)


def test_every_paper_that_the_code_cites_is_listed():
    files = [*(ROOT / "src").rglob("*.py"), *(ROOT / "benchmarks").glob("*.py")]
    code = "\n".join(file.read_text("utf-8") for file in files)
    cited = {f"https://arxiv.org/abs/{paper}" for paper in re.findall(r"arXiv:(\d+\.\d+)", code)}
    assert cited == {link for link in links("docs/methods/papers.md") if "arxiv.org" in link}
