"""Checks of the sites' lists of columns. They need no rows, so they can run before any approval."""

import difflib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from potluck.core.errors import abbreviate
from potluck.data.rows import normalize_name
from potluck.tasks.base import CheckedColumns
from potluck.tasks.checks.proposals import advice, prepare_line

IMAGE = "image"
_SIMILAR_NAME = 0.6


class SiteFault(NamedTuple):
    """A fault in one site's data that would spoil a run, with a message that names the site."""

    site: str
    text: str


@dataclass(frozen=True)
class SourceHeader:
    """The columns of one source, after `[prepare]`."""

    site: str
    part: str
    """The rows that the source is for: "train", "validation" or "test"."""
    types: Mapping[str, str]
    """Each column's type, such as "number", "text" or "image", or "" if it is not known."""

    @property
    def names(self) -> dict[str, str]:
        """Each column's name as the source spells it, by its normalised name."""
        return {normalize_name(name): name for name in self.types}

    @property
    def title(self) -> str:
        """The source's name at the start of a sentence."""
        return (
            f"Site {self.site!r}"
            if self.part == "train"
            else f"The {self.part} data of {self.site!r}"
        )


def find_column_faults(
    headers: Sequence[SourceHeader], checked: CheckedColumns, held_out: Sequence[str] | None = None
) -> list[SiteFault]:
    """Return a fault for each source whose columns would make the run fail.

    `held_out` names the columns that validation and test sources need, if not all.
    """
    training = [header for header in headers if header.part == "train"]
    usual = _usual_columns(training)
    has_images = any(IMAGE in header.types.values() for header in headers)  # then the only input
    reads_all = checked.inputs is None and not has_images
    needed = {normalize_name(name): name for name in [*checked.labels, *(checked.inputs or ())]}
    if reads_all:
        needed = usual | needed
    labels, faults = set(map(normalize_name, checked.labels)), []
    for header in headers:
        wanted = needed
        if header.part != "train" and held_out is not None and not reads_all:
            wanted = {normalize_name(name): name for name in held_out}
        if fault := _compare_header(header, wanted, usual, training, labels, reads_all):
            faults.append(SiteFault(header.site, fault))
    return faults


def _usual_columns(training: Sequence[SourceHeader]) -> dict[str, str]:
    """Return the columns that most training sources have. In a tie, the first source decides."""
    holders = Counter(key for header in training for key in header.names)
    usual: dict[str, str] = {}
    for header in training:
        for key, name in header.names.items():
            if 2 * holders[key] + (header is training[0]) > len(training):
                usual.setdefault(key, name)
    return usual


def _compare_header(
    header: SourceHeader,
    needed: Mapping[str, str],
    usual: Mapping[str, str],
    training: Sequence[SourceHeader],
    labels: Collection[str],
    reads_all: bool,
) -> str | None:
    """Return what is wrong with one source's columns, and the lines that mend it.

    `needed`, `usual` and `labels` are by normalised name. With `reads_all`, the task reads every
    column, so a column that other sites lack is a fault too.
    """
    own = header.names
    lacking = [name for key, name in needed.items() if key not in own]
    extra = [name for key, name in own.items() if key not in usual and key not in needed]
    new_names = _match_names(extra, lacking, list(own.values()), list(usual.values()))
    sentences = []
    if lacking:
        holder = next((h.site for h in training if normalize_name(lacking[0]) in h.names), None)
        unlike = f", unlike site {holder!r}" if holder else ""
        sentences.append(f"{header.title} has no column {_listed(lacking)}{unlike}.")
    if new_names:
        lines = (prepare_line(header.site, ["rename", old], new) for old, new in new_names.items())
        sentences.append(
            f"It has {_listed(list(new_names))}, which may be the same. {advice(*lines)}"
        )
    elif lacking:
        sentences.append(f"It has: {abbreviate(list(own.values()), 40)}.")
    if reads_all:  # otherwise the recipe names its columns, and can name others
        absent = [name for name in lacking if name not in new_names.values()]
        absent = [name for name in absent if normalize_name(name) not in labels]
        if absent:
            line = prepare_line(None, ["drop"], absent)
            sentences.append(f"All sites can leave out {_listed(absent)}. {advice(line)}")
        surplus = [name for name in extra if name not in new_names]
        if surplus and header.part == "train":
            line = prepare_line(header.site, ["drop"], surplus)
            sentences.append(
                f"{header.title} has {_listed(surplus)}, which other sites lack. {advice(line)}"
            )
    return " ".join(sentences) or None


def _match_names(
    extra: Sequence[str], lacking: Sequence[str], own: Sequence[str], usual: Sequence[str]
) -> dict[str, str]:
    """Pair a source's extra columns with those that it lacks, by name or else by position."""
    free = {normalize_name(name): name for name in extra}
    new_names = {}
    for name in lacking:
        if close := difflib.get_close_matches(normalize_name(name), free, 1, _SIMILAR_NAME):
            new_names[free.pop(close[0])] = name
    unmatched = [name for name in lacking if name not in new_names.values()]
    if len(unmatched) == len(free) == 1:
        return new_names | {free.popitem()[1]: unmatched[0]}
    for old, name in zip(own, usual, strict=False):
        if name in unmatched and old in free.values():
            new_names[old] = name
    return new_names


def find_type_mismatches(headers: Sequence[SourceHeader], checked: CheckedColumns) -> Iterator[str]:
    """Yield a warning for each column that holds numbers in some sources and text in others."""
    holders: dict[str, dict[str, dict[str, None]]] = {}
    spelled: dict[str, str] = {}
    for header in headers:
        for name in checked.among(list(header.types)):
            key = normalize_name(spelled.setdefault(normalize_name(name), name))
            holders.setdefault(key, {}).setdefault(header.types[name], {})[header.site] = None
    for key, sites in holders.items():
        if "number" in sites and "text" in sites:
            yield (
                f"Column {spelled[key]!r} holds text at {abbreviate(list(sites['text']))}, but "
                f"numbers at {abbreviate(list(sites['number']))}. `potluck submit --check` "
                "compares the values, and proposes the lines that mend any fault."
            )


def _listed(names: Sequence[str]) -> str:
    return abbreviate([repr(name) for name in names], 40)
