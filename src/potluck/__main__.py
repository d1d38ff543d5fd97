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


if __name__ == "__main__":
    start()
