"""The settings that are crossed, and few cells in which every two of them meet."""

import random
import re
from functools import cache
from itertools import combinations, product
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "combinations.md"

TEXT_TASKS = ("text", "chat", "completion", "preference", "seq2seq", "extractive-qa", "groups")
RULES = ("median", "trimmed-mean", "krum", "norm-bound")
AXES = {
    "task": ("table", "regression", "images", "self-supervised", *TEXT_TASKS),
    "strategy": (
        *("fedavg", "fedprox", "fedadam", "scaffold", "pgfed", "ditto", "diloco"),
        *("fedssl", "fedu", "fedema", "atc", "atc-mixing", "atc-vanilla"),
    ),
    "lora": (None, "factors", "products"),
    "backend": ("in-process", "cohort", "workers", "network"),
    "privacy": (None, "record-privacy", "site-privacy"),
    "aggregation": (None, *RULES, "secure"),
    "compression": (None, "int8", "sparse"),
    "contributions": (None, "contributions"),
    "personal": (None, "private", "finetune"),
    "unseen": (None, "unseen"),
    "hub": (None, "hub"),
    "baselines": (None, "baselines"),
    "resumed": (None, "resumed"),
}
"""The first level of each is the plainest. A cell is a dict with a level for each axis."""
AXIS_OF = {level: axis for axis, levels in AXES.items() for level in levels if level}

_BATCHED = {"table", "regression", "images", "fedavg", "fedprox", "fedadam"}
_BESIDE_ROUNDS = {"finetune", "unseen", "hub", "baselines", "resumed"}
UNBATCHED = [
    frozenset({"cohort", level})
    for level, axis in AXIS_OF.items()
    if axis != "backend" and level not in _BATCHED | _BESIDE_ROUNDS
]
"""Not refused: the run leaves the cohort path, which would hide that path from the other levels."""
LEFT_OUT = [frozenset({"network", "baselines"}), frozenset({"network", "resumed"})]
"""`potluck submit` has no baselines, and tests/network/test_faults.py restarts real parties."""


@cache
def conflicts():
    """The sets of levels that the manual says are refused."""
    rows = [line.split("|") for line in PAGE.read_text("utf-8").splitlines() if line[:1] == "|"]
    return [
        one | other
        for _, these, those, *_ in rows[2:]
        for one, other in product(_alternatives(these), _alternatives(those))
    ]


def _alternatives(text):
    named = [frozenset(re.findall("`(.*?)`", part)) for part in text.split(",")]
    assert set().union(*named) <= AXIS_OF.keys(), text
    if "every task but" in text:
        return [frozenset({task}) for task in AXES["task"] if {task} not in named]
    return named


def name(cell):
    return "+".join(filter(None, map(cell.get, AXES)))


def named(text):
    """The cell with these levels, and otherwise the plainest."""
    plain = {axis: levels[0] for axis, levels in AXES.items()}
    return plain | {AXIS_OF[level]: level for level in text.split("+")}


def pairs(cell):
    return set(map(frozenset, combinations(cell.items(), 2)))


def isolated(clashes):
    """For each clash, the plainest cell that has it and no other, if there is one."""
    cells = {}
    for clash in clashes:
        others = [other for other in _clashes() if other != clash]
        start = {AXIS_OF[level]: level for level in clash}
        if cell := _complete(start, others, lambda cell, axis: AXES[axis]):
            cells[clash] = cell
    return cells


def covering(seed=0, done=()):
    """Cells without a clash that, with those `done`, hold each pair that such a cell can hold."""
    rng, clashes, cells = random.Random(seed), _clashes(), []
    every = [
        ((first, one), (second, other))
        for first, second in combinations(AXES, 2)
        for one, other in product(AXES[first], AXES[second])
    ]
    unmet = set(map(frozenset, every)).difference(*map(pairs, done))

    def most_needed(cell, axis):
        def gain(level):
            return sum(frozenset({(axis, level), item}) in unmet for item in cell.items())

        levels = AXES[axis]  # a tie goes to the cheapest back end, and otherwise to chance
        shuffled = levels if axis == "backend" else rng.sample(levels, len(levels))
        return sorted(shuffled, key=gain, reverse=True)

    for pair in every:
        if frozenset(pair) in unmet and (cell := _complete(dict(pair), clashes, most_needed)):
            cells.append(cell)
            unmet -= pairs(cell)
    return cells


def _clashes():
    return [*conflicts(), *UNBATCHED, *LEFT_OUT]


def _complete(cell, clashes, choices):
    """Fill the other axes with the first of their `choices` that leads to no clash."""
    lacking = {clash.difference(cell.values()) for clash in clashes}
    barred = {level for levels in lacking if len(levels) == 1 for level in levels}
    empty = [axis for axis in AXES if axis not in cell]
    if frozenset() in lacking or any(barred.issuperset(AXES[axis]) for axis in empty):
        return None
    if not empty:
        return {axis: cell[axis] for axis in AXES}
    levels = (level for level in choices(cell, empty[0]) if level not in barred)
    tries = (_complete(cell | {empty[0]: level}, lacking, choices) for level in levels)
    return next(filter(None, tries), None)
