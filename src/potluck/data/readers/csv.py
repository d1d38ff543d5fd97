"""Read CSV, TSV and other delimited text, and detect its delimiter and quoting."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from potluck.core.errors import InputError
from potluck.data.column_blocks import combine_chunks
from potluck.data.readers import number_formats
from potluck.data.readers.decoding import read_first_lines, read_text
from potluck.data.readers.source import ResolvedSource
from potluck.data.readers.table_layout import (
    TableHeader,
    find_header,
    header_sample_rows,
    refuse_totals_row,
    unnamed_cell_error,
)
from potluck.data.readers.type_inference import infer_types
from potluck.data.rows import Rows

_BLOCK_BYTES, _BLOCK_BYTES_PER_COLUMN = 2**21, 2**12
"""How much text Arrow parses at a time. A block should fit in the cache, but hold many rows."""
_BATCH_ROWS = 256
_DELIMITERS = "\t;,|"
"""The delimiters to try, best first. A comma in every row may be a decimal mark instead."""
_SAMPLE_CHARACTERS = 2**20
_SAMPLE_ROWS = 200
_HEADER_SAMPLE_CELLS = 2**20
"""Enough for ten rows of the widest table that may be read."""
_EXCEL_HINT = re.compile(r'"?sep=([ -!#-~\t])"?[,;\t ]*(?=[\r\n])', re.IGNORECASE)


@dataclass(frozen=True)
class CsvDialect:
    """How a text file separates and encloses its cells."""

    delimiter: str
    quoting: bool = True
    """Whether double quotes enclose cells, or else are ordinary text."""
    padded: bool = False
    """Whether spaces follow the delimiters."""

    def parse_rows(self, text: str) -> Iterator[list[str]]:
        lines = (line.group() for line in re.finditer(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text))
        if not (self.padded or '"' in text):  # splitting is several times as fast as `csv`
            bare_lines = (line.rstrip("\r\n") for line in lines)
            return (line.split(self.delimiter) if line else [] for line in bare_lines)
        csv.field_size_limit(2**31 - 1)
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoting else csv.QUOTE_NONE,
            skipinitialspace=self.padded,
        )


def read(source: ResolvedSource) -> Rows:
    rows, dialect = _read_as_text(source)
    # Semicolons come from the countries where 1.234 is a thousand and more.
    usual_mark = None if dialect.delimiter == ";" else "."
    rows = refuse_totals_row(infer_types(rows, source.settings, usual_mark=usual_mark))
    # Join each column's chunks once. Otherwise Arrow would join them whenever rows are taken.
    return replace(rows, table=combine_chunks(rows.table))


def read_column_names(source: ResolvedSource) -> list[str]:
    text, is_complete = read_first_lines(source)
    dialect, text = _detect_dialect(text, source, is_complete=is_complete)
    return list(find_header(_first_rows(text, dialect, source), source).columns)


def _first_rows(text: str, dialect: CsvDialect, source: ResolvedSource) -> list[list[str]]:
    """Return the rows in which to look for the header. Very wide rows make do with fewer."""
    rows, filled_cells = [], 0
    for row in islice(dialect.parse_rows(text), header_sample_rows(source)):
        rows.append(row)
        if len(rows) > (source.settings.header_row or 0):
            filled_cells += len(row) - row.count("")
        if filled_cells > _HEADER_SAMPLE_CELLS:
            break
    return rows


def _read_as_text(source: ResolvedSource) -> tuple[Rows, CsvDialect]:
    """Return a file's rows with every cell still text, and the file's dialect."""
    dialect, text = _detect_dialect(read_text(source), source, is_complete=True)
    first_rows = _first_rows(text, dialect, source)
    header = find_header(first_rows, source)
    utf8 = text.encode()
    del text  # a large file should not be held twice while it is parsed
    cells = _parse_with_arrow(utf8, dialect, header, first_rows)
    if cells is None:
        cells = _parse_row_by_row(utf8.decode(), dialect, header, source.origin)
    return _name_columns(cells, header, source.origin), dialect


def _parse_with_arrow(
    utf8: bytes, dialect: CsvDialect, header: TableHeader, first_rows: list[list[str]]
) -> pa.Table | None:
    """Parse the cells below the header with Arrow, which is fast.

    Return None if the rows are not all equally long, or the text is otherwise too irregular.
    """
    widths = Counter(len(row) for row in first_rows[header.row :] if row)
    width = max(widths, key=widths.__getitem__, default=0)
    if width <= max(header.columns.values(), default=0) or dialect.delimiter == " ":
        return None
    above = "".join(cell for row in first_rows[: header.row] for cell in row)
    has_quotes = b'"' in utf8
    if (dialect.padded and has_quotes) or "\n" in above or "\r" in above:
        return None
    positions = [str(position) for position in range(width)]
    try:
        cells = pyarrow.csv.read_csv(
            pa.BufferReader(utf8),
            pyarrow.csv.ReadOptions(
                column_names=positions,
                skip_rows=header.row,
                block_size=_BLOCK_BYTES + width * _BLOCK_BYTES_PER_COLUMN,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter,
                quote_char='"' if dialect.quoting else False,
                newlines_in_values=has_quotes,
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(positions, pa.string()),
                check_utf8=False,
                null_values=[],  # which text does not use, but Arrow indexes for each column
            ),
        )
    except pa.ArrowInvalid:
        return None
    if any(pc.any(_is_filled(column)).as_py() for column in cells.columns[len(header.names) :]):
        return None
    if dialect.padded:
        return pa.table([pc.utf8_ltrim(column, " ") for column in cells.columns], positions)
    return cells


def _parse_row_by_row(text: str, dialect: CsvDialect, header: TableHeader, origin: str) -> pa.Table:
    """Parse the cells below the header in Python, which copes with any text.

    Spare delimiters at the end of a row are ignored. A row with too few or too many cells raises an
    error that names the row.
    """
    width, needed = len(header.names), max(header.columns.values(), default=0) + 1
    schema = pa.schema([(str(position), pa.string()) for position in range(width)])

    def fit_to_header(number: int, row: list[str]) -> list[str]:
        if "".join(row if len(row) < needed else row[width:]).strip():
            expected = f"the header in row {header.row}" if header.is_in_file else "data.columns"
            raise InputError(
                f"Row {number} of {origin} ({dialect.delimiter.join(row)[:80]!r}) has {len(row)} "
                f"cell{'s' * (len(row) != 1)}, but {expected} has {needed}. Correct the row, or "
                f"set data.delimiter if {dialect.delimiter!r} is not what parts the cells."
            )
        return row[:width] + [""] * (width - len(row))

    numbered = islice(enumerate(dialect.parse_rows(text), 1), header.row, None)
    rows = (row if len(row) == width else fit_to_header(number, row) for number, row in numbered)
    batches = []
    while batch := list(islice(rows, _BATCH_ROWS)):
        batches.append(pa.record_batch(list(zip(*batch, strict=True)), schema=schema))
    return pa.Table.from_batches(batches, schema).combine_chunks()


def _name_columns(cells: pa.Table, header: TableHeader, origin: str) -> Rows:
    """Give the columns their names from the header, and leave out the empty rows."""
    numbers = np.arange(len(cells), dtype=np.int64) + header.row + 1
    named = set(header.columns.values())
    used = np.zeros(len(cells), dtype=bool)
    for position, column in enumerate(cells.columns):
        if position in named and used.all():
            continue
        filled = _is_filled(column).to_numpy()
        if position not in named and filled.any():
            at = int(filled.argmax())
            raise unnamed_cell_error(column[at].as_py(), position, int(numbers[at]), header, origin)
        used |= filled
    table = cells.select(list(header.columns.values())).rename_columns(list(header.columns))
    return Rows(table if used.all() else table.filter(used), origin, numbers[used])


def _is_filled(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.not_equal(pc.utf8_trim_whitespace(column), "")


def _detect_dialect(
    text: str, source: ResolvedSource, *, is_complete: bool
) -> tuple[CsvDialect, str]:
    """Return the text's dialect, and the text with Excel's `sep=;` line left empty.

    `is_complete` is false if the text is only the start of the file.
    """
    delimiter = source.settings.delimiter
    if hint := _EXCEL_HINT.match(text):
        delimiter, text = delimiter or hint[1], text[hint.end() :]
    sample = text[:_SAMPLE_CHARACTERS]
    dialect = _detect_padding(delimiter, sample) if delimiter else _guess_delimiter(sample, source)
    if source.settings.quoting is False:
        return replace(dialect, quoting=False), text
    if '"' in text:
        dialect = _check_quotes(dialect, text, source, is_complete=is_complete)
    return dialect, text


def _guess_delimiter(sample: str, source: ResolvedSource) -> CsvDialect:
    """Return the dialect whose delimiter gives the most rows the same number of cells."""

    def score(dialect: CsvDialect) -> tuple[float, bool]:
        width, share = _commonest_width(dialect, sample)
        return share, width == len(source.settings.columns or [])

    quotings = [False] if source.settings.quoting is False else [True, False]
    candidates = [
        replace(_detect_padding(delimiter, sample), quoting=quoting)
        for quoting in quotings
        for delimiter in _DELIMITERS
        if delimiter in sample and (quoting or delimiter == "\t" or len(quotings) == 1)
    ]
    best = max(candidates, key=score, default=None)
    if best and score(best)[0]:
        return replace(best, quoting=True)
    spaces = CsvDialect(" ", padded=True)
    rows = [row for row in islice(spaces.parse_rows(sample), _SAMPLE_ROWS) if any(row)]
    if _commonest_width(spaces, sample)[1] == 1 and any(map(number_formats.is_number, rows[-1])):
        return spaces
    return CsvDialect(",")


def _commonest_width(dialect: CsvDialect, sample: str) -> tuple[int, float]:
    """Return the commonest number of cells in a row, and the share of rows that have it.

    A number must be above one to be chosen. Text that seems to be one column gives (1, 0).
    """
    rows = [row for row in islice(dialect.parse_rows(sample), _SAMPLE_ROWS) if "".join(row).strip()]
    widths = [len(row) - (dialect.delimiter == " " and not row[-1]) for row in rows]
    counts = Counter(width for width in widths if width > 1)
    if not counts or (widths[0] == 1 and counts.total() < len(widths) / 3):
        return 1, 0
    width, count = counts.most_common(1)[0]
    return width, count / len(widths)


def _detect_padding(delimiter: str, sample: str) -> CsvDialect:
    """Return the dialect for this delimiter, noting whether spaces usually follow it."""
    unquoted = re.sub(r'"[^"]*"', "x", sample)
    spaced = unquoted.count(delimiter + " ") > 0.9 * unquoted.count(delimiter)
    return CsvDialect(delimiter, padded=delimiter == " " or spaced)


def _check_quotes(
    dialect: CsvDialect, text: str, source: ResolvedSource, *, is_complete: bool
) -> CsvDialect:
    """Make sure that no stray quote swallows rows, and return the dialect to use.

    Tab-separated files often have no quoting. For such a file, the returned dialect has quoting
    turned off if that fits the text better.
    """
    starts_quoted = re.match(r'"[^"\t]*"\t', text)
    may_be_unquoted = (
        dialect.delimiter == "\t" and not source.settings.quoting and not starts_quoted
    )
    unquoted = replace(dialect, quoting=False)
    if rest := _text_from_bad_quote(dialect, text):
        if may_be_unquoted and _has_equal_widths(unquoted, text):
            return unquoted
        if not is_complete:
            return dialect
        row = sum(1 for _ in dialect.parse_rows(text[: len(text) + 1 - len(rest)])) + 1
        raise InputError(
            f"Row {row} of {source.origin} ({rest.splitlines()[0][:80]!r}) has a quote that does "
            "not close at the end of its cell. Correct it, or set data.quoting = false if quotes "
            "are ordinary text."
        )
    if may_be_unquoted and _has_equal_widths(unquoted, text):
        for row, cells in enumerate(dialect.parse_rows(text), 1):
            if any("\t" in cell and "\n" in cell for cell in cells):
                raise InputError(
                    f"A quote in row {row} of {source.origin} closes only in a later line, which "
                    "could also be a row of its own. Set data.quoting = false if quotes are "
                    "ordinary text, or true if they enclose cells."
                )
    return dialect


def _text_from_bad_quote(dialect: CsvDialect, text: str) -> str:
    """Return the rest of the text, starting at the first badly quoted row.

    A line end is added to it. If every row is quoted correctly, the result is "".
    """
    delimiter = rf"\x{ord(dialect.delimiter):02x}"
    padding = " *" if dialect.padded else ""
    first = rf'[^"{delimiter}\r\n{padding[:1]}]'
    cell = rf'{padding}(?:"(?:[^"]|"")*" *|{first}[^{delimiter}\r\n]*|)'
    good_rows = rf"^(?:{cell}(?:{delimiter}{cell})*[\r\n])*"
    terminated = pa.scalar(text + "\n", pa.large_string())
    if pc.match_substring_regex(terminated, good_rows + "$").as_py():
        return ""
    return str(pc.replace_substring_regex(terminated, good_rows, "", max_replacements=1).as_py())


def _has_equal_widths(dialect: CsvDialect, text: str) -> bool:
    """Return whether every line has the same number of cells, apart from titles at the top."""
    widths = (len(row) for row in dialect.parse_rows(text) if "".join(row).strip())
    first = next((width for width in widths if width > 1), 1)
    return all(width == first for width in widths)
