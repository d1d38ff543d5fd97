"""The coordinator's limit of open files, which bounds the number of sites that it can serve."""

import errno
import sys

from potluck.core.retry import exception_chain

if sys.platform != "win32":
    import resource

FILES_PER_SITE = 3
"""A site keeps two connections open, and one file is open while it downloads or uploads."""
OWN_FILES = 256
"""The open files that are set aside for the coordinator itself, and for its other members."""
WANTED_FILES = 2**16
"""Enough open files for twice the most sites that one run may name."""

HOW_TO_RAISE = "Raise its hard limit of open files: LimitNOFILE in systemd, or `ulimit -n`."
OUT_OF_FILES = f"The coordinator cannot open any more files. {HOW_TO_RAISE}"


def raise_file_limit() -> int | None:
    """Raise this process's limit of open files as far as is useful and allowed, and return it.

    The usual limit of 1,024 is enough for only 256 sites. It returns None if there is no limit.
    """
    if sys.platform == "win32":
        return None
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return None
    wanted = WANTED_FILES if hard == resource.RLIM_INFINITY else min(WANTED_FILES, hard)
    if wanted <= soft:
        return soft
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    except ValueError:  # macOS may allow fewer than its hard limit says
        return soft
    return wanted


def most_sites(file_limit: int) -> int:
    """Return the number of sites that a coordinator can serve with so many open files."""
    return max(0, file_limit - OWN_FILES) // FILES_PER_SITE


def is_out_of_files(error: BaseException) -> bool:
    """Return whether an error, or one that led to it, says that too many files are open."""
    return any(
        isinstance(cause, OSError) and cause.errno in (errno.EMFILE, errno.ENFILE)
        for cause in exception_chain(error)
    )
