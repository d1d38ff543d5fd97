"""How much a file may hold. The limits lie well above real use, and stop a bad file early."""

from potluck.core.errors import InputError

MAX_BYTES = 8 * 2**30
MAX_EXPANSION = 200
"""How many times its own size a compressed file may unpack to, once past `ANY_EXPANSION_BYTES`."""
ANY_EXPANSION_BYTES = 256 * 2**20
MAX_COLUMNS = 100_000
MAX_CELLS = 1_000_000_000
MAX_LOOSE_CELLS = 50_000_000
"""For workbooks and JSON, where every cell, even an empty one, becomes a Python object."""
MAX_DEPTH = 32


def refuse_past(limit: int, count: int, what: str, origin: str) -> None:
    if count > limit:
        raise InputError(f"{origin} has more than the limit of {limit:,} {what}.")


def unpacked_limit(packed_bytes: int) -> int:
    return min(MAX_BYTES, max(ANY_EXPANSION_BYTES, MAX_EXPANSION * packed_bytes))
