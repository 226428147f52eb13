"""Where the command line starts."""

import signal


def main() -> None:
    # Python's own handler would print a traceback, and until the commands are loaded there is nothing to close.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    from p2psync.cli.main import main as run_command

    run_command()


if __name__ == "__main__":
    main()
