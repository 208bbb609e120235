"""The `tenshm` command, which replaces this process with the C program inside the package."""

import os
import signal
import sys


def main() -> None:
    # Python ignores these signals, and the program would inherit that setting.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    # The program hands some verbs back to this package, and so needs this very interpreter.
    os.environ["TENSHM_PYTHON"] = sys.executable
    os.execv(os.path.join(os.path.dirname(__file__), "bin", "tenshm"), ["tenshm", *sys.argv[1:]])


if __name__ == "__main__":
    main()
