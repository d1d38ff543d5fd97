"""Find an Arrow table's column of images, and name its class numbers from its metadata."""

import json
import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from potluck.data.arrow_types import IMAGE_FILE, KEEPS_NAME, is_bytes_type, is_image_type
from potluck.data.rows import normalize_name

_IMAGE_SIGNATURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|BM.{13}\0\0\0|RIFF.{4}WEBP|II\*\0|MM\0\*", re.DOTALL
)


def with_class_names(table: pa.Table) -> pa.Table:
    """Replace the numbers in Hugging Face `ClassLabel` columns with the names they stand for."""
    try:
        features = dict(json.loads(table.schema.metadata[b"huggingface"])["info"]["features"])
    except (KeyError, TypeError, ValueError):
        return table
    for position, name in enumerate(table.column_names):
        if classes := _class_names(features.get(name)):
            named = _name_classes(table[position].combine_chunks(), pa.array(classes))
            table = table.set_column(position, name, named)
    return table


def with_image_column(table: pa.Table) -> pa.Table:
    """Rename a table's column of images to `image`, and give image files the type `IMAGE_FILE`.

    The table is returned unchanged if it is unclear which column holds the images, or if another
    column is already called `image`.
    """
    images = [
        at
        for at, column in enumerate(table.columns)
        if is_image_type(column.type) and _is_surely_images(column)
    ]
    taken = [at for at, name in enumerate(table.column_names) if normalize_name(name) == "image"]
    chosen = taken or images
    if len(chosen) != 1 or chosen[0] not in images:
        return table
    if table.field(chosen[0]).metadata == KEEPS_NAME:
        return table
    column = table[chosen[0]]
    if not isinstance(column.type, pa.FixedShapeTensorType):
        column = pa.chunked_array([_to_image_files(chunk) for chunk in column.chunks], IMAGE_FILE)
    return table.set_column(chosen[0], "image", column)


def _class_names(feature: Any) -> list[str] | None:
    """Return the class names in a Hugging Face feature: a `ClassLabel`, or a list of those."""
    if isinstance(feature, list) and feature:
        return _class_names(feature[0])
    if not isinstance(feature, dict):
        return None
    if feature.get("_type") == "ClassLabel":
        return [str(name) for name in feature.get("names", [])]
    return _class_names(feature.get("feature"))


def _name_classes(labels: pa.Array, classes: pa.Array) -> pa.Array:
    if pa.types.is_integer(labels.type):
        return classes.take(pc.if_else(pc.less(labels, 0), None, labels))  # -1 is "no label".
    if pa.types.is_list(labels.type) or pa.types.is_large_list(labels.type):
        named = _name_classes(labels.values, classes)
        return type(labels).from_arrays(labels.offsets, named, mask=labels.is_null())
    return labels


def _is_surely_images(column: pa.ChunkedArray) -> bool:
    """Return whether a column of an image type is known to hold images, and may be renamed.

    Bytes could be text, so the first cell must start as an image file does. A struct must have
    exactly the fields of `IMAGE_FILE`, since any others would be lost.
    """
    if is_bytes_type(column.type):
        first = pc.index(column.is_valid(), True).as_py()
        return bool(first >= 0 and _IMAGE_SIGNATURE.match(column[first].as_py()))
    return not pa.types.is_struct(column.type) or set(column.type.names) == set(IMAGE_FILE.names)


def _to_image_files(chunk: pa.Array) -> pa.Array:
    if is_bytes_type(chunk.type):
        fields = [chunk, pa.nulls(len(chunk))]
    else:
        fields = [chunk.field("bytes"), chunk.field("path")]
    fields = [array.cast(field.type) for array, field in zip(fields, IMAGE_FILE, strict=True)]
    return pa.StructArray.from_arrays(fields, fields=list(IMAGE_FILE), mask=chunk.is_null())
