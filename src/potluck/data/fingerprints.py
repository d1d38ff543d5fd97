"""A digest of a table's values, by which a run recognises its data when it resumes."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from potluck.data.imaging import dicom_series, nifti
from potluck.data.imaging.paths import PICTURE_SUFFIXES
from potluck.data.people import table_with_people
from potluck.data.rows import Rows

_NESTED_TYPE = b"nested_type"


def table_fingerprint(table: pa.Table) -> str:
    """Return a SHA-256 digest of the column names and values, however Arrow lays them out.

    For a picture that is given by its path, only the file's name and size are hashed. DICOM and
    NIfTI files keep their size when they are edited, so their content is hashed.
    """
    digest = hashlib.sha256()
    for field, column in zip(table.schema, table.columns, strict=True):
        digest.update(f"{field.name}:{len(column)}".encode())
        if recorded := (field.metadata or {}).get(_NESTED_TYPE):
            values = [text and json.loads(text) for text in column.to_pylist()]
            kind = pa.ipc.read_schema(pa.py_buffer(recorded))[0].type
            with suppress(pa.ArrowException):  # an opener's dates are text in JSON, and stay so
                column = pa.chunked_array([pa.array(values, kind)])
        for piece in _value_bytes(
            column.chunk(0) if column.num_chunks == 1 else _combine_chunks(column)
        ):
            digest.update(piece)
    return digest.hexdigest()


def rows_fingerprint(rows: Rows) -> str:
    """Return the `table_fingerprint` of rows, which also covers the person of each."""
    return table_fingerprint(table_with_people(rows, "(person)"))


def _image_file_bytes(path: Path) -> Iterator[bytes]:
    """Yield what identifies the image at a path, which may be that of a DICOM series."""
    yield f"{path.name}:{path.is_file() and path.stat().st_size}".encode(errors="replace")
    if not path.name or path.name.lower().endswith(PICTURE_SUFFIXES):
        return
    try:
        if dicom_series.series_folder(path):
            files = list(dicom_series.series_files(path))
        else:
            is_scan = nifti.is_nifti(path) or dicom_series.is_dicom(path)
            files = nifti.channel_files(path) if is_scan else []
        for file in files:
            yield _content_digest(file, (stat := file.stat()).st_size, stat.st_mtime_ns)
    except (OSError, ValueError):  # the image is named as unreadable when it is decoded
        yield b"unreadable"


@lru_cache(maxsize=2**14)
def _content_digest(path: Path, size: int, modified: int) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def record_nested_types(table: pa.Table, types: Mapping[str, pa.DataType]) -> pa.Table:
    """Return the table with a note of the nested Arrow type that each column of JSON text fits.

    Such a column is hashed as values of that type, which is how the first release read it. So the
    runs of that release still recognise their data.
    """
    for name, kind in types.items():
        note = {_NESTED_TYPE: pa.schema([(name, kind)]).serialize().to_pybytes()}
        position = table.column_names.index(name)
        table = table.set_column(position, table.field(name).with_metadata(note), table[name])
    return table


def _combine_chunks(column: pa.ChunkedArray) -> pa.Array:
    return (
        column.cast(pa.large_binary()).combine_chunks()
        if _is_text_or_bytes(column.type)
        else column.combine_chunks()
    )


def _is_text_or_bytes(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def _value_bytes(array: pa.Array) -> Iterator[bytes | memoryview]:
    """Yield the array's values as bytes.

    Arrow's own buffers cannot be hashed as they are: they also hold padding and unused slots.
    """
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if array.null_count:
        yield f"{array.null_count} missing".encode()
        yield from _value_bytes(pc.indices_nonzero(array.is_null()))
        array = array.drop_null()
    kind = array.type
    if len(array) == 0:
        return
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        yield np.from_dlpack(array).data
    elif _is_text_or_bytes(kind):
        array = array.cast(pa.large_binary())
        ends = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, 8 * array.offset)
        yield np.diff(ends).data
        yield memoryview(array.buffers()[2] or b"")[ends[0] : ends[-1]]
    elif pa.types.is_struct(kind) and kind.names == ["bytes", "path"]:
        yield from _value_bytes(array.field("bytes"))
        for path in array.filter(array.field("bytes").is_null()).field("path").to_pylist():
            yield from _image_file_bytes(Path(path or ""))
    elif pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        yield from _value_bytes(pc.list_value_length(array))
        yield from _value_bytes(array.flatten())
    else:
        yield repr(array.to_pylist()).encode()
