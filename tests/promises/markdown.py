"""The pieces of a generated page."""

import inspect
import re


def page(title, *blocks):
    note = "<!-- Written by `make docs` from the code's docstrings. Edit those. -->"
    return "\n\n".join(filter(None, [f"# {title}", note, *blocks])) + "\n"


def table(header, rows):
    if not rows:
        return ""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(_cell, cells))} |" for cells in lines)


def paragraphs(docstring):
    return re.split(r"\n\s*\n", inspect.cleandoc(docstring or ""))


def _cell(text):
    return " ".join(text.split()).replace("|", r"\|")
