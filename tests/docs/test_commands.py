"""The commands, options and scripts that the manual and the examples name are real."""

import re

import pytest
import typer
from docs.pages import PAGES, ROOT, blocks, spans, words

from potluck.cli.main import app

POTLUCK = typer.main.get_command(app)
EXAMPLES = sorted(path.name for path in (ROOT / "examples").glob("*.*"))


def find(arguments):
    """The command that the first arguments name, and the remaining ones."""
    command = POTLUCK
    while hasattr(command, "commands") and arguments and not arguments[0].startswith("-"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    return command, arguments


def options(command):
    """Those of the command, and of any below it."""
    own = {name for param in command.params for name in [*param.opts, *param.secondary_opts]}
    return own.union({"--help"}, *map(options, getattr(command, "commands", {}).values()))


def flags(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))


def check_line(line):
    arguments = words(re.split(r" [<>|] ", line)[0])
    if "potluck" in arguments:  # also after `torchrun ... -m`
        command, rest = find(arguments[arguments.index("potluck") + 1 :])
        if command is POTLUCK:  # parsing its own options would act on them
            assert set(rest) <= options(POTLUCK), line
        else:
            command.make_context(command.name, rest)
    check_files(line)


def check_files(text):
    for path in re.findall(r"\b(?:benchmarks|examples|tests)/[\w/.-]+", text):
        assert (ROOT / path).exists(), text
    if script := re.search(r"python (benchmarks/\S+)", text):
        assert flags(text) <= flags((ROOT / script[1]).read_text("utf-8")), text


@pytest.mark.parametrize("page", PAGES)
def test_command_lines_parse(page):
    for block in blocks(page, "sh", "console"):
        for line in block.lines():
            check_line(line)


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_examples_command_lines_parse(example):
    text = (ROOT / "examples" / example).read_text("utf-8")
    for line in re.findall(r"(?m)^(?:#   |    )((?:potluck|python) .*)", text):
        check_line(line)


@pytest.mark.parametrize("page", PAGES)
def test_commands_in_sentences_exist_with_their_options(page):
    scripts = "".join(path.read_text("utf-8") for path in (ROOT / "benchmarks").glob("*.py"))
    anywhere = options(POTLUCK) | flags(scripts)
    for span in spans(page):
        check_files(span)
        first, *rest = span.split() or [""]
        if first.startswith("--"):
            assert flags(span) <= anywhere, span
        elif first == "potluck" or (first in POTLUCK.commands and flags(span)):
            command, _ = find(rest if first == "potluck" else [first, *rest])
            assert flags(span) <= options(command), span
