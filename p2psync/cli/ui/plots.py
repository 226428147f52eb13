"""Checking `--plot` before the work that it would draw."""

from pathlib import Path

from p2psync.errors import UsageError

_FORMATS = (".png", ".svg", ".pdf")


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(f"--plot needs a file that ends in {', '.join(_FORMATS)}; {str(path)!r} does not")
    if not path.parent.is_dir() or path.is_dir():
        raise UsageError(f"--plot cannot write {path}: " + ("it is a folder" if path.is_dir() else "no such folder"))
