"""Notice a row of totals under a table, which would otherwise be learned as an example."""

import math
import re

import pyarrow as pa
import pyarrow.compute as pc

from potluck.core.errors import InputError
from potluck.data.rows import Rows

_TITLE = re.compile(r"\s*(grand )?(totals?|totale|totaal|sum|summe|somme|gesamt)\b", re.IGNORECASE)


def refuse_totals(rows: Rows) -> Rows:
    if len(rows) < 3:
        return rows
    last = [column[-1].as_py() for column in rows.table.columns]
    titles = [cell for cell in last if isinstance(cell, str) and _TITLE.match(cell)]
    if titles and any(_ends_in_its_sum(column) for column in rows.table.columns):
        raise InputError(
            f"Row {rows.numbers[-1]} of {rows.origin} ({titles[0][:60]!r}) adds up the rows above "
            "it, so it is not an example. Delete it."
        )
    return rows


def _ends_in_its_sum(column: pa.ChunkedArray) -> bool:
    if column.type not in (pa.int64(), pa.float64()):
        return False
    above, last = column[:-1], column[-1].as_py()
    if not last or pc.sum(pc.not_equal(above, 0), min_count=0).as_py() < 2:
        return False
    return math.isclose(pc.sum(above).as_py(), last, rel_tol=1e-6)
