"""The manual's pages, as their code blocks, code spans, links and headings."""

import re
import shlex
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
)


@dataclass(frozen=True)
class Block:
    language: str
    text: str

    def lines(self):
        """The commands of a shell block, or of a console block without their output."""
        lines = self.text.replace("\\\n", " ").splitlines()
        if self.language == "console":
            return [line[2:] for line in lines if line.startswith("$ ")]
        return [line for line in lines if words(line)] if self.language == "sh" else []

    @property
    def file(self):
        """The file that a Python block is, if its first line names one."""
        return (found := re.match(r"# (\w+\.py)\n", self.text)) and found[1]

    def execute(self):
        """Run Python, and return what it defines. A file is only saved, for recipes to name."""
        names = {"__name__": "__main__"}
        if self.file:
            Path(self.file).write_text(self.text, "utf-8")
        else:
            exec(self.text, names)
        return names


def words(line):
    return shlex.split(line, comments=True)


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text("utf-8"))


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or []]


def blocks(page, *languages):
    found = [Block(token.info, token.content) for token in _tokens(page) if token.type == "fence"]
    return [block for block in found if not languages or block.language in languages]


def spans(page):
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def links(page):
    targets = (token.attrGet("href") or token.attrGet("src") for token in _inline(page))
    return [target for target in targets if target]


@cache
def anchors(page):
    """Those that GitHub gives the headings, and any that are written as HTML."""
    tokens, found = _tokens(page), []
    for before, token in pairwise(tokens):
        if before.type == "heading_open":
            title = "".join(child.content for child in token.children)
            found.append(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-"))
    return {*found, *re.findall(r'<a (?:id|name)="([^"]+)"', (ROOT / page).read_text("utf-8"))}
