"""Where the command line starts."""

from p2psync.cli.stopping import hold_signals


def main() -> None:
    hold_signals()
    from p2psync.cli.main import main as run_command

    run_command()


if __name__ == "__main__":
    main()
