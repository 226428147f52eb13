"""The names of a checkpoint's tensors, without what wrappers of the model added to them."""

from collections.abc import Iterable

from p2psync.errors import CheckpointError

WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}  # no model calls a layer this
_PARALLEL = "module"  # what DDP adds, but also an ordinary name for a layer


def plain_names(saved: Iterable[str]) -> dict[str, str]:
    """Maps each saved name to its plain one. `module` goes only where all names have it, after the same start."""
    names = list(saved)
    paths = [[part for part in name.split(".")[:-1] if part not in WRAPPERS] for name in names]
    shared = 0
    for parts in zip(*paths, strict=False):
        if len(set(parts)) > 1:
            break
        shared += 1
    start = [part for part in paths[0][:shared] if part != _PARALLEL] if paths else []
    origins: dict[str, str] = {}
    for name, path in zip(names, paths, strict=True):
        plain = ".".join([*start, *path[shared:], name.rpartition(".")[2]])
        if origins.setdefault(plain, name) != name:
            raise CheckpointError(f"{origins[plain]!r} and {name!r} are both {plain!r} without their wrappers' names")
    return {name: plain for plain, name in origins.items()}
