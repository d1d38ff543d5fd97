"""Tell from a column's Arrow type whether it holds images or bytes.

This is apart from `potluck.data.images` because that module imports PyTorch. The file readers need
these functions too, and they must not import PyTorch.
"""

import pyarrow as pa

IMAGE_FILE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
"""The type that readers give a column of image files. A cell holds a file's bytes, or its path."""
KEEPS_NAME = {b"potluck": b"keeps its name"}
"""The metadata of a column of images that a recipe names, which a reader must not rename."""
_BYTES_TYPES = (pa.binary().id, pa.large_binary().id)


def is_image_type(kind: pa.DataType) -> bool:
    """Return whether a column of this type holds images.

    An image is an array of two or three axes, the bytes of a file, or a struct with those `bytes`.
    """
    if isinstance(kind, pa.FixedShapeTensorType):
        return len(kind.shape) in (2, 3)
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return is_bytes_type(kind)


def is_bytes_type(kind: pa.DataType) -> bool:
    return kind.id in _BYTES_TYPES
