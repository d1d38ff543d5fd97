"""Turn the bytes of a text file or a recipe into text."""

import codecs

from potluck.core.errors import InputError
from potluck.core.run_warnings import warn
from potluck.data.readers.limits import read_bytes_within_limits, read_first_bytes
from potluck.data.readers.source import ResolvedSource

_START_BYTES = 2**22
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
"""The encodings of files that begin with a byte-order mark, and so state their own encoding."""
_CANDIDATES = (*_MARKED, "ascii", "utf-8", "utf-16-le", "utf-16-be", "cp1252")
"""The encodings to choose from. With a free choice, short Western files are often misread."""
_ADVICE = 'Save it as UTF-8, or set data.encoding, for example to "cp1250" or "shift_jis".'


def decode(
    data: bytes,
    origin: str,
    stated: str | None = None,
    *,
    advice: str = _ADVICE,
    is_whole: bool = True,
) -> str:
    """Return a file's text, and warn if the file is not Unicode and no encoding is `stated`.

    `origin` names the file in messages, and `advice` ends them. Unless `is_whole`, `data` is only
    the file's start: it may end within a character, and the warning is left to the full reading.
    """
    import chardet  # a slow import, which most commands do not need

    found = chardet.detect(
        data, max_bytes=len(data) + 1, include_encodings=_CANDIDATES, compat_names=False
    )["encoding"]
    encoding = found if found in _MARKED else stated or found
    if encoding is None:
        raise InputError(f"{origin} is not text, or has control characters in it. {advice}")
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data, is_whole)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"The text in line {line} of {origin} is not {encoding}. {advice}"
        ) from None
    if is_whole and not stated and encoding == "cp1252":
        problem = (
            "is not Unicode, so it is read as Windows-1252 (cp1252), which suits only Western "
            f"European letters. {advice}"
        )
        warn(f"{origin} {problem}", redacted=f"A file {problem}")
    if is_whole and found == "utf-8" and not codecs.lookup(encoding).name.startswith("utf-8"):
        problem = f"is read as {encoding}, as data.encoding says, though it could be UTF-8."
        warn(f"{origin} {problem}", redacted=f"A file {problem}")
    return text


def read_text(source: ResolvedSource) -> str:
    data = read_bytes_within_limits(source.path, source.origin)
    return decode(data, source.origin, source.settings.encoding)


def read_first_lines(source: ResolvedSource) -> tuple[str, bool]:
    """Return a text file's first complete lines, and whether they are the whole file."""
    data = read_first_bytes(source.path, _START_BYTES)
    text = decode(data, source.origin, source.settings.encoding, is_whole=False)
    if len(data) < _START_BYTES:
        return text, True
    return text[: max(text.rfind("\n"), text.rfind("\r")) + 1] or text, False
