"""The entry point of the `p2psync` command. It holds back signals before it begins the slow imports."""

import sys

from p2psync.cli.signals import hold_signals
from p2psync.platforms import WINDOWS_ADVICE, is_windows


def main() -> None:
    if is_windows():
        sys.exit(f"error: {WINDOWS_ADVICE}")
    hold_signals()
    from p2psync.cli.main import main as run_command

    run_command()


if __name__ == "__main__":
    main()
