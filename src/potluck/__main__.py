"""Starts the `potluck` command. It imports little itself, so that an early Ctrl-C is handled."""

import sys

INTERRUPTED_STATUS = 130


def start() -> None:
    """Load the command line and run it. An interrupt ends it without a traceback."""
    try:
        from potluck.cli.main import main

        main()
    except BaseException as error:
        # A library that is interrupted while it loads may raise an error of its own.
        cause: BaseException | None = error
        while cause and not isinstance(cause, KeyboardInterrupt | SystemExit):
            cause = cause.__context__
        if not isinstance(cause, KeyboardInterrupt):
            raise
        sys.exit(INTERRUPTED_STATUS)
    finally:
        if "torch" in sys.modules:
            _skip_native_destructors()


def _skip_native_destructors() -> None:
    """Have the process end as soon as Python has shut down, with the same exit status.

    Python still runs its exit handlers and closes its files. What is skipped comes after that:
    PyTorch's C++ code unregisters its thousands of operators, which takes over a tenth of a second.
    """
    import ctypes
    import platform

    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)  # the handler that is registered last runs first


if __name__ == "__main__":
    start()
