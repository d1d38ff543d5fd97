"""Read dates, amounts of money and percentages as numbers.

A table keeps these cells as text. A task converts them when it needs a column of numbers.
"""

import datetime
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from potluck.data.readers import number_formats
from potluck.data.readers.settings import ReadSettings
from potluck.data.rows import Rows, normalize_name

DATE, PERCENT = "date", "%"
"""Two of the units that `unit_of` returns. Any other unit is a currency."""

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june", "july", "august"),
    *("september", "october", "november", "december"),
)
_MONTHS = {name[:n]: at for at, name in enumerate(_MONTH_NAMES, 1) for n in (3, 4, len(name))}
_NAME, _YEAR = f"(?P<name>{'|'.join(_MONTHS)})\\.?", r"(?P<year>\d{4}|\d\d)"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_TIME = (
    r"(?:(?:t|,? |:)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|gmt|(?P<zone>[+-]\d\d):?(?P<zone_minutes>\d\d)?)?)?"
)
_DATES = [
    re.compile(_WEEKDAY + date + _TIME)
    for date in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        # A year of two digits needs a padded day and month, or versions like 1.2.10 would be dates.
        rf"(?=\S+\d{{4}}|\d\d\.\d\d\.)(?P<day>\d\d?)\.(?P<month>\d\d?)\.{_YEAR}",
        rf"(?=\S+\d{{4}}|\d\d-\d\d-|\d+/)(?P<first>\d\d?)[-/](?P<next>\d\d?)[-/]{_YEAR}",
        rf"{_DAY}[-/ ]?{_NAME},?[-/ ]?{_YEAR}",
        rf"{_NAME}[-/ ]{_DAY},?[-/ ]{_YEAR}",
    )
]
_CURRENCY = (
    r"(?:us|ca?|au?|nz|hk|r)?\$|[€£¥₹₩₽₺₪]|kr\.?|zł|kč"
    r"|usd|eur|gbp|chf|jpy|cny|inr|cad|aud|nzd|sek|nok|dkk|pln|czk|huf|brl|mxn|zar"
)
_SAME_CURRENCY = {"usd": "$", "us$": "$", "eur": "€", "gbp": "£", "inr": "₹", "kr.": "kr"}
_CURRENCIES_WITH_POINT = ("$", "£", "¥", "₹")
"""The currencies whose amounts have a decimal point, unless the file shows otherwise."""
_SIGN = f"[-+{number_formats.MINUS}(]?"
_AMOUNT = re.compile(
    rf"{_SIGN}(?:(?P<before>{_CURRENCY}) ?{_SIGN})?(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?)\)?"
    rf"(?: ?(?P<after>%|{_CURRENCY}))?[-)]?"
)
_SAMPLE_CELLS = 100


@lru_cache(maxsize=2**16)
def unit_of(key: str) -> str | None:
    """Return `DATE`, `PERCENT` or the currency of a cell, or None if the cell has no unit.

    Here and below, a key is a cell's text after `normalize_name`.
    """
    if _match_date(key):
        return DATE
    if (match := _AMOUNT.fullmatch(key)) and bool(match["before"]) != bool(match["after"]):
        unit = match["before"] or match["after"]
        return _SAME_CURRENCY.get(unit, unit)
    return None


def _match_date(key: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.fullmatch(key) for pattern in _DATES)), None)


def shown_day_first(keys: Iterable[str]) -> bool | None:
    """Return whether dates such as 25/01/2024 put the day first, or None if they do not show it."""
    orders = set()
    for match in filter(None, map(_DATES[2].fullmatch, keys)):
        first, second = int(match["first"]), int(match["next"])
        if (first > 12) != (second > 12):
            orders.add(first > 12)
    return orders.pop() if len(orders) == 1 else None


@lru_cache(maxsize=2**16)
def to_days(key: str, day_first: bool | None) -> float | None:
    """Return a date as days since 1 January 1970, or None if it is no date of the calendar.

    If `day_first` is None, the result is also None for a date such as 01/02/2024. A time of day
    gives a fraction of a day, and is taken for UTC unless it has an offset.
    """
    if not (match := _match_date(key)):
        return None
    parts = match.groupdict()
    if "first" in parts:
        day, month = int(parts["first"]), int(parts["next"])
        if day_first is None and day != month:
            return None
        day, month = (day, month) if day_first else (month, day)
    else:
        day = int(parts["day"])
        month = _MONTHS[parts["name"]] if "name" in parts else int(parts["month"])
    year, hour = int(parts["year"]), int(parts["hour"] or 0)
    if len(parts["year"]) == 2:
        year += 2000 if year < 30 else 1900  # as spreadsheets read it
    if parts["half"]:
        hour = hour % 12 + 12 * (parts["half"] == "pm")
    zone = parts["zone"] or "+0"
    offset = 60 * int(zone) + int(zone[0] + (parts["zone_minutes"] or "0"))
    with suppress(ValueError):
        moment = datetime.datetime(
            year, month, day, hour, int(parts["minute"] or 0), 0, 0, datetime.UTC
        )
        return (
            (moment - _EPOCH).total_seconds() + float(parts["second"] or 0) - 60 * offset
        ) / 86400
    return None


def shown_decimal_mark(keys: Iterable[str]) -> str | None:
    """Return the decimal mark of some amounts, if only one mark fits them all."""
    numbers = [match["digits"] for match in filter(None, map(_AMOUNT.fullmatch, keys))]
    patterns = number_formats.NUMBER.items()
    marks = [mark for mark, pattern in patterns if all(re.match(pattern, n) for n in numbers)]
    return marks[0] if len(marks) == 1 else None


@lru_cache(maxsize=2**16)
def to_amount(key: str, mark: str | None) -> float | None:
    """Return an amount of money as a number, and a percentage as a share: 13.5% is 0.135.

    A spreadsheet stores a percentage in the same way. `mark` is the decimal mark, if it is known.
    The result is None if the cell is no amount, or if its value depends on an unknown mark.
    """
    if not (match := _AMOUNT.fullmatch(key)) or key.count("(") != key.count(")"):
        return None
    digits, unit = match["digits"], unit_of(key)
    if mark is None and re.match(number_formats.AMBIGUOUS_NUMBER, digits):
        if unit not in _CURRENCIES_WITH_POINT and not (unit == PERCENT and "." in digits):
            return None
        mark = "."
    mark = mark or shown_decimal_mark([key]) or "."
    if not re.match(number_formats.NUMBER[mark], digits):
        return None
    plain = re.sub(rf"[^\d{mark}]", "", digits).replace(",", ".")
    sign = "-" if set(key) & {"-", "(", number_formats.MINUS} else ""
    return float(sign + plain + ("e-2" if unit == PERCENT else ""))


def with_conventions(rows: Rows, settings: ReadSettings) -> Rows:
    """Note how a whole file writes dates and amounts, since a few of its rows may not show that."""
    keys = [key for column in rows.table.columns for key in _keys_that_show_conventions(column)]
    day_first = shown_day_first(keys)
    mark = shown_decimal_mark(key for key in keys if unit_of(key))
    return replace(
        rows,
        day_first=settings.day_first if day_first is None else day_first,
        decimal_mark=mark or settings.decimal,
    )


def _keys_that_show_conventions(column: pa.ChunkedArray) -> Collection[str]:
    """Return a column's distinct keys, if it begins with amounts or with dates like 01/02/2024."""
    if column.type != pa.string():
        return []
    first_cells = column[: _SAMPLE_CELLS + column.null_count].drop_null()[:_SAMPLE_CELLS]
    start = pc.utf8_slice_codeunits(first_cells, 0, 60).to_pylist()
    keys = list(map(normalize_name, start))
    telling = sum(
        bool(_DATES[2].fullmatch(key)) or unit_of(key) not in (None, DATE) for key in keys
    )
    if telling <= len(keys) / 2:
        return []
    return list(map(normalize_name, column.drop_null().unique().to_pylist()))
