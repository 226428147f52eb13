"""Prints constraints that keep this environment's torch, and every requirement in it that now holds."""

from importlib.metadata import distributions

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name


def constraints() -> set[str]:
    on_the_path = [found for found in distributions() if found.name]
    installed = {str(canonicalize_name(found.name)): found for found in reversed(on_the_path)}  # the first one wins
    lines = {f"torch=={installed['torch'].version}"} if "torch" in installed else set()
    for name, distribution in installed.items():
        for text in distribution.requires or []:
            try:
                wanted = Requirement(text)
            except InvalidRequirement:  # old system packages have some, which installers pass over too
                continue
            present = installed.get(canonicalize_name(wanted.name))
            applies = name != "p2psync" and (wanted.marker is None or wanted.marker.evaluate({"extra": ""}))
            if applies and present and wanted.specifier and wanted.specifier.contains(present.version, True):
                lines.add(f"{wanted.name}{wanted.specifier}")
    return lines


if __name__ == "__main__":
    print("\n".join(sorted(constraints())))
