"""Where `extractlab` and `python -m extractlab` start. Nothing is imported before Ctrl-C is taken care of."""

import signal
import sys
from types import FrameType


def main() -> None:
    """Run a command, and end without a traceback on Ctrl-C."""
    interrupted = False

    def interrupt(_number: int, _frame: FrameType | None) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
    try:
        from extractlab import cli

        cli.main()
    except (KeyboardInterrupt, Exception):
        # A library that is interrupted while it loads may raise an error of its own instead.
        if not interrupted:
            raise
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
