"""How sites agree on a table's features, in two exchanges of sums and counts.

The first (`survey_columns`) decides whether each column holds numbers or categories. The second
(`measure_columns`) finds the spread of the numbers and the names of the categories.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from potluck.core.errors import InputError, SiteDataError, abbreviate
from potluck.core.setup import Agreement
from potluck.data.column_blocks import map_columns
from potluck.data.readers.quantities import DATE, PERCENT, unit_of
from potluck.data.readers.repeated_names import find_repeats
from potluck.data.rows import Rows, normalize_name
from potluck.tasks.base import DataSite
from potluck.tasks.tabular import cells, identifiers, scaling, yes_no

MIN_CATEGORY_ROWS = 5
"""The fewest training rows that a category needs at a site before that site names it."""
MAX_CATEGORIES = 1000
NEAR_UNIQUE_SHARE = 0.9
"""The share of distinct values at or above which a column is taken for ids, and left out."""
MAX_STRAY_TEXT_SHARE = 0.1
"""The largest share of text cells in a column of numbers that is treated as a mistake.

A column with more text is read as categories.
"""
MIN_ID_ROWS = 10
"""The fewest rows that a column needs to be taken for ids. Fewer values may differ by chance."""

CATEGORIES_HINT = "If the column holds categories, list it in task.categorical."


def survey_columns(site: DataSite, columns: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return a site's counts and sums for each column, by its normalised name.

    No cell's text is included. "withheld" gives the reason why a column's values stay at the site.
    """
    splits = list(site.rows.values())
    kinds = _count_standard_numbers(splits, columns)
    others = [column for column in columns if column not in kinds]
    counted = map_columns(partial(_count_cell_kinds, splits), others, sum(map(len, splits)))
    kinds |= zip(others, counted, strict=True)
    totals = {column: kinds[column] for column in columns}
    id_columns = identifiers.find_id_columns(splits, columns)
    for column, ids in id_columns.items():
        filled = totals[column]["numbers"] + totals[column].get("text", 0)
        totals[column]["withheld"] = {ids.reason: filled}
    if train := site.rows.get("train"):
        numeric = [column for column in columns if not totals[column].get("text")]
        values = cells.read_numbers(train, numeric, CATEGORIES_HINT)
        identifiers.blank_few_ids(splits, numeric, values)
        for column, sums in zip(numeric, scaling.column_sums(values), strict=True):
            totals[column] |= sums
        for index in identifiers.id_candidates(values):
            has_unit = "units" in totals[numeric[index]]
            if not has_unit and identifiers.looks_like_ids(train, numeric[index], values[index]):
                totals[numeric[index]]["ids"] = totals[numeric[index]]["count"]
        for column in id_columns.keys() & set(numeric):
            totals[column]["ids"] = totals[column]["count"]
    return {normalize_name(column): counts for column, counts in totals.items()}


def _count_standard_numbers(splits: Sequence[Rows], columns: Sequence[str]) -> dict[str, Any]:
    """Count the filled cells of each column that is int64 or float64 in all of a site's splits.

    A column's result is the same as that of `_count_cell_kinds`, which is slower.
    """
    counts = dict.fromkeys(columns, sum(map(len, splits)))
    for rows in splits:
        positions, arrays = rows.standard_numbers, rows.table.columns
        counts = {
            c: n - arrays[positions[c]].null_count for c, n in counts.items() if c in positions
        }
    return {column: {"numbers": count} for column, count in counts.items()}


def _count_cell_kinds(splits: Sequence[Rows], column: str) -> dict[str, Any]:
    """Count a column's "numbers" and its "text" cells, over all of a site's splits.

    "text_sites" is 1 if this site's cells alone make the column categorical. Dates, money and
    percentages are numbers, and "units" counts them. "unclear" counts those with two readings.
    """
    numbers = unclear = 0
    units: Counter[str] = Counter()
    text: Counter[str] = Counter()
    for rows in splits:
        array = rows.column(column)
        if cells.is_numeric_type(array.type):
            numbers += len(array) - array.null_count
            continue
        counts = cells.counts_by_key(cells.read_categories(rows, column).counts())
        for name, value in cells.parse_keys(counts, rows).items():
            if value is None:
                text[name] += counts[name]
                unclear += counts[name] * cells.is_unclear(name, rows)
            elif name not in cells.MISSING_NUMBERS:
                numbers += counts[name]
                if unit := unit_of(name):
                    units[unit] += counts[name]
    if not text:
        return {"numbers": numbers} | ({"units": dict(units)} if units else {})
    if 2 * unclear > text.total():
        return {"numbers": numbers, "text": text.total(), "text_sites": 1, "unclear": unclear}
    commas = sum(count for name, count in text.items() if cells.has_commas(name))
    if commas < text.total():  # a few words kept the reader from converting the others
        numbers += commas
    words = (text.total() - commas) or commas
    has_codes = any(name.isdigit() for name in text)
    return {"numbers": numbers, "text": words, "text_sites": int(has_codes or words > numbers)}


def measure_columns(
    site: DataSite, centers: Mapping[str, float], categorical: Sequence[str]
) -> dict[str, Any]:
    """Return a site's sums for each number column, and its counts of common categories.

    The sums are of the distances from the column's value in `centers`, and of their squares.
    They come with the column's `scaling.bulk_sums`.
    """
    totals: dict[str, Any] = {}
    for split, rows in site.rows.items():
        if split == "train":
            values = cells.read_numbers(rows, list(centers), CATEGORIES_HINT)
            identifiers.blank_few_ids([rows], list(centers), values)
            totals |= zip(centers, scaling.column_sums(values, list(centers.values())), strict=True)
            bulks = scaling.bulk_sums(values, site.min_count, rows.people)
            id_columns = identifiers.find_id_columns([rows], list(centers))
            for column, bulk in zip(centers, bulks, strict=True):
                if column not in id_columns:  # a median may be an id
                    totals[column] |= bulk
            counts = map_columns(partial(_count_categories, site), categorical, len(rows))
            totals |= zip(categorical, counts, strict=True)
        else:
            others = (column for column in centers if column not in rows.standard_numbers)
            as_text = [c for c in others if not cells.is_numeric_type(rows.column(c).type)]
            cells.read_numbers(rows, as_text, CATEGORIES_HINT)  # only to refuse stray text
    return totals


def _count_categories(site: DataSite, column: str) -> dict[str, Any]:
    """Count a column's filled cells, its distinct values, and the rows of each common value.

    Only training rows are counted. A column of ids has no common value, whoever asks for it.
    """
    rows = site.rows["train"]
    categories = cells.read_categories(rows, column)
    spellings = categories.counts()
    totals = cells.counts_by_key(spellings)
    values = Counter({name: n for name, n in totals.items() if name not in cells.MISSING_NUMBERS})
    if values and all(map(cells.is_number, values)):
        totals = values
    counts = {"count": totals.total(), "distinct": len(totals)}
    if ids := identifiers.find_ids(site.rows.values(), column, as_categories=True):
        return counts | {"common": {}, "withheld": {ids.reason: totals.total()}}
    people = identifiers.people_by_value([(categories, rows.people)])
    named = {key for key in totals if people[key] >= max(MIN_CATEGORY_ROWS, site.min_count)}
    return counts | {"common": {s: n for s, n in spellings.items() if cells.cell_key(s) in named}}


def refuse_repeated_names(columns: Sequence[str], origin: str) -> None:
    """Raise an error if a file has different input columns under one name."""
    for name, numbered in find_repeats(columns).items():
        raise InputError(
            f"{origin} has {len(numbered)} columns named {name!r}, and they differ. Rename one, or "
            f"list the inputs in task.features, where they are called {abbreviate(numbered)}."
        )


def allowed_tamings(setting: str | None, target: Agreement) -> list[str]:
    """Return which results of `scaling.robust_scaling` may be used, given `task.scaling`.

    A skewed label often grows in proportion to an input with a heavy tail, as costs do with income.
    So by default, tails are not compressed for such a `target`.
    """
    if setting == "standard":
        return []
    return ["limit"] if target.get("skewed") and not setting else ["limit", "asinh"]


def shared_columns(
    headers: Mapping[str, Sequence[str]], training: Collection[str], key: str = "task.features"
) -> list[str]:
    """Return the columns that the training sites have, in the order of the first such site.

    `headers` holds every site's column names, and `training` names the sites that train. A site
    that lacks any of the columns raises an error, which advises the recipe's `key`.
    """
    first_seen: dict[str, tuple[str, str]] = {}
    for site, header in headers.items():
        if site in training:
            for column in header:
                first_seen.setdefault(normalize_name(column), (column, site))
    for site, header in headers.items():
        present = set(map(normalize_name, header))
        if lacking := [seen for name, seen in first_seen.items() if name not in present]:
            problem = (
                f"Site {site!r} has no column {abbreviate([repr(name) for name, _ in lacking])}, "
                f"unlike site {lacking[0][1]!r}. Add or rename it there, or set {key} to "
                "the columns that all sites have."
            )
            raise SiteDataError(problem, {site: problem})
    return [column for column, _ in first_seen.values()]


@dataclass
class FeaturePlan:
    """The coordinator's decisions on which columns are numbers, categories or left out."""

    columns: list[str]
    centers: dict[str, float] = field(default_factory=dict)
    """The number columns, each with the value that the sites measure its spread around."""
    categorical: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    """The columns that are not used, each with the reason."""
    notes: list[str] = field(default_factory=list)
    """Warnings for the user."""
    units: dict[str, str] = field(default_factory=dict)
    """The number columns that hold dates, money or percentages, each with its commonest unit."""
    tamings: Collection[str] = ("limit", "asinh")
    """Which results of `scaling.robust_scaling` may be used."""
    outdated_sites: Sequence[str] = ()
    """The sites whose release can neither tame a column nor merge spellings of yes and no."""
    training_rows: int = 0
    """The number of training rows at all sites, or 0 if it is not known."""
    _mixed: list[str] = field(default_factory=list)
    """The categorical columns that hold both numbers and text."""

    def classify(self, column: str, total: Mapping[str, Any], listed: bool, forced: bool) -> None:
        """Decide whether a column holds numbers, holds categories or is left out.

        `total` is the sum of all sites' `survey_columns` for it. `listed` says that the user named
        the column in `task.features`, and `forced` that they named it in `task.categorical`.
        """
        numbers, text, count = total["numbers"], total.get("text", 0), total.get("count", 0)
        much_text = text > max(MAX_STRAY_TEXT_SHARE * (numbers + text), 1)
        is_id = count >= MIN_ID_ROWS and total.get("ids", 0) >= NEAR_UNIQUE_SHARE * count
        units = total.get("units", {})
        is_categorical = forced or total.get("text_sites") or much_text
        if total.get("unclear") and not forced:
            self.left_out[column] = (
                "its values can be read in two ways, like 01/02/2024 or 1.250 €. "
                + cells.UNCLEAR_HINT
            )
        elif is_categorical and (why := identifiers.why_withheld(total, numbers + text)):
            self.left_out[column] = why  # so no site is asked for its values
        elif is_categorical:
            self.categorical.append(column)
            if numbers and not forced:
                self._mixed.append(column)
        elif text:  # the sites that hold the stray text will report it in the next exchange
            self.centers[column] = 0.0
        elif count == 0:
            self.left_out[column] = "it is empty in all training rows"
        elif 0 < units.get(DATE, 0) < numbers:
            self.left_out[column] = "it holds dates in some files, and other numbers in others"
        elif is_id and not listed:
            self.left_out[column] = "it looks like an id. To use it, list it in task.features"
        else:
            self.centers[column] = scaling.mean_of(total)
            if units:
                self._choose_unit(column, units, numbers)

    def _choose_unit(self, column: str, units: Mapping[str, int], numbers: int) -> None:
        """Note a column's commonest unit, and warn if its cells may not all be in that unit."""
        self.units[column] = max(sorted(units), key=units.__getitem__)
        if len(units) > 1:
            self.notes.append(
                f"Column {column!r} has amounts in {abbreviate(sorted(units))}, which are not "
                "converted. Bring them to one unit."
            )
        elif units.get(PERCENT, numbers) < numbers:
            self.notes.append(
                f"Column {column!r} has both percentages and plain numbers. 13.5% is read as "
                "0.135, so check that the plain numbers are shares of 1 too."
            )

    def agreement(self, measured: Mapping[str, Any]) -> Agreement:
        """Return the agreed inputs, given the sum of all sites' `measure_columns`."""
        features: list[dict[str, Any]] = []
        categorical = set(self.categorical)
        for column in self.columns:
            if column in self.centers and not measured[column]["count"]:
                self.left_out[column] = "it holds too few people's ids to hide them in a mean"
            elif column in self.centers:
                features.append(self._number_feature(column, measured[column]))
            elif column in categorical and (
                kept := self._kept_categories(column, measured[column])
            ):
                features.append(self._category_feature(column, kept, measured[column]["common"]))
                if column in self._mixed and not features[-1].get("yes_no"):
                    self.notes.append(
                        f"Column {column!r} holds both numbers and text, so it is read as "
                        "categories. If the text means that there is no value, list it in "
                        "data.missing."
                    )
        if not features:
            reasons = "".join(f" {name!r}: {why}." for name, why in self.left_out.items())
            raise InputError(
                f"No column is left to learn from.{reasons} Check the data and task.features."
            )
        agreed: Agreement = {
            "kind": "table",
            "features": features,
            "left_out": self.left_out,
            "notes": self.notes,
        }
        if self.training_rows:
            counts = {f["name"]: _usable_cells(measured[f["name"]]) for f in features}
            shares = {name: round(min(n / self.training_rows, 1), 2) for name, n in counts.items()}
            agreed["usable_shares"] = {name: share for name, share in shares.items() if share < 1}
        return agreed

    def _number_feature(self, column: str, total: Mapping[str, float]) -> Agreement:
        """Return the encoding of a number column, given the sum of all sites' measurements."""
        center = self.centers[column]
        feature: Agreement = {"name": column, **scaling.mean_and_scale(center, total)}
        if column in self.units:
            feature["unit"] = self.units[column]
        if not scaling.standard_deviation(center, total):
            return feature | {"constant": True}
        robust = scaling.robust_scaling(center, total)
        if not robust or robust.keys().isdisjoint(self.tamings):
            return feature
        if self.outdated_sites:
            self._note_outdated(f"Wild cells or a heavy tail flatten column {column!r}")
            return feature
        return feature | robust

    def _category_feature(
        self, column: str, kept: list[str], counts: Mapping[str, int]
    ) -> Agreement:
        """Return the encoding of a column of categories, with spellings of yes and no merged."""
        feature = {"name": column, "categories": kept}
        keys = list(map(cells.cell_key, kept))
        if not yes_no.are_spellings(keys, or_unknown=True) or all(map(cells.is_number, keys)):
            return feature
        merged = yes_no.merge_spellings(counts)
        if len(merged) == len(kept):
            return feature | {"yes_no": True}
        if self.outdated_sites:
            self._note_outdated(f"Column {column!r} has several spellings of yes and no")
            return feature
        return feature | {"categories": merged, "yes_no": True}

    def _note_outdated(self, problem: str) -> None:
        self.notes.append(
            f"{problem}. Potluck mends that once these sites upgrade: "
            f"{abbreviate(self.outdated_sites)}."
        )

    def _kept_categories(self, column: str, total: Mapping[str, Any]) -> list[str]:
        """Return a column's categories. If there are none to keep, note why it is left out."""
        common = total["common"]
        if why := identifiers.why_withheld(total, total["count"]):
            self.left_out[column] = why
            return []
        if total["distinct"] >= NEAR_UNIQUE_SHARE * total["count"] > 0:
            self.left_out[column] = "nearly every row has a value of its own, like a name or an id"
            return []
        if not common:
            self.left_out[column] = (
                f"no value has {MIN_CATEGORY_ROWS} training rows, of different people, at any site"
            )
        categories = cells.usual_spellings(common)
        if len(categories) > MAX_CATEGORIES:
            self.notes.append(f"Column {column!r} keeps its {MAX_CATEGORIES:,} commonest values.")
            totals = cells.counts_by_key(common)
            commonest = set(sorted(sorted(totals), key=lambda n: -totals[n])[:MAX_CATEGORIES])
            categories = [name for name in categories if cells.cell_key(name) in commonest]
        return categories


def _usable_cells(total: Mapping[str, Any]) -> int:
    """Return how many of a column's training cells hold a number, or a category with a name."""
    return int(sum(total["common"].values()) if "common" in total else total["count"])
