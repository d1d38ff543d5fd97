"""Work through a table's columns quickly: a long table's in threads, and a wide table's in blocks.

A call to Arrow or NumPy has a fixed cost, which outweighs the work if a column has few rows. So
short columns are joined into a block, and one call covers them all.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_BLOCK_CELLS = 2**17
_ROWS_FOR_THREADS = 10_000
_STANDARD_NUMBERS = (pa.int64().id, pa.float64().id)

Column = TypeVar("Column")
Result = TypeVar("Result")


def map_columns(
    function: Callable[[Column], Result], columns: Sequence[Column], row_count: int
) -> list[Result]:
    """Return the function's result for each column, using threads if the columns are long.

    `row_count` is the length of a column. The results are in the order of `columns`. If the
    function fails for several columns, the error of the first one is raised. The function must not
    call `warn`, because a warning from another thread would be missing from the run's warnings.
    """
    if row_count <= _ROWS_FOR_THREADS or len(columns) < 2:
        return list(map(function, columns))
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return list(pool.map(function, columns))


def map_blocks(
    function: Callable[[Sequence[Column]], Sequence[Result]],
    columns: Sequence[Column],
    row_count: int,
) -> list[Result]:
    """Return a result for each column, from a function that takes a block of columns at a time.

    A block has as many columns of `row_count` rows as fit in the processor's cache, and at least
    one. The function must return a result for each column of its block.
    """
    return map_spans(lambda span: function(columns[span]), len(columns), row_count)


def map_spans(
    function: Callable[[slice], Sequence[Result]], column_count: int, row_count: int
) -> list[Result]:
    """Do as `map_blocks` does, with a function that takes a block as a slice of positions."""
    width = max(1, _BLOCK_CELLS // max(1, row_count))
    spans = [slice(start, start + width) for start in range(0, column_count, width)]
    return [result for results in map_columns(function, spans, row_count) for result in results]


def is_standard_number(kind: pa.DataType) -> bool:
    """Return whether an Arrow type is int64 or float64, as all numbers are after reading."""
    return kind.id in _STANDARD_NUMBERS


def join_columns(columns: Sequence[pa.ChunkedArray]) -> pa.Array:
    """Return the cells of columns of one type as one array, column after column."""
    chunks = [chunk for column in columns for chunk in column.chunks]
    return (
        chunks[0]
        if len(chunks) == 1
        else pa.chunked_array(chunks, columns[0].type).combine_chunks()
    )


def combine_chunks(table: pa.Table) -> pa.Table:
    """Return the table with each column's chunks joined, as far as Arrow's types allow."""
    if len(table) <= _ROWS_FOR_THREADS:
        return table.combine_chunks()
    columns = map_columns(
        lambda at: table.select([at]).combine_chunks()[0], range(table.num_columns), len(table)
    )
    return pa.table(columns, schema=table.schema)


def take_rows(table: pa.Table, indices: NDArray[np.int64]) -> pa.Table:
    """Return the rows of a table at these positions."""
    # For no rows, `take` would still make an array for each column. Only extension types need one.
    if not len(indices) and not any(
        isinstance(t, pa.BaseExtensionType) for t in table.schema.types
    ):
        return pa.Table.from_batches([], table.schema)
    if len(indices) <= _ROWS_FOR_THREADS or not table.num_columns:
        return table.take(indices)
    positions = pa.array(indices)
    columns = map_columns(lambda column: column.take(positions), table.columns, len(indices))
    return pa.table(columns, schema=table.schema)


def to_floats(table: pa.Table, positions: Sequence[int]) -> NDArray[np.float64]:
    """Copy the int64 or float64 columns at `positions` to [columns, rows], with NaN for null."""
    if not (positions and len(table)):
        return np.empty((len(positions), len(table)))
    batches = filter(len, table.select(positions).to_batches())
    parts: list[NDArray[np.float64]] = [
        batch.to_tensor(null_to_nan=True, row_major=False).to_numpy().T for batch in batches
    ]
    return parts[0] if len(parts) == 1 else np.ascontiguousarray(np.concatenate(parts, axis=1))
