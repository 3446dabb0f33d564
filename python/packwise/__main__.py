"""The `packwise` command: the same code as the binary."""

import signal
import sys

from packwise import _native


def main() -> None:
    # Python's handler only sets a flag, which nothing would read until the command had ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.main(["packwise", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
