"""Transformers' own conversions between a model's tensors and its checkpoint's, traced into a `NameMap`."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple

from p2psync.errors import MismatchError
from p2psync.tensors.rearranging.name_map import NameMap, Shape


class LoadedNames(NamedTuple):
    """Where `from_pretrained` would put the tensors of a checkpoint."""

    names: NameMap
    ignored: set[str]  # the checkpoint's tensors that it would pass over without a word


def own_conversions(model: Any) -> list[Any] | None:
    """Returns the conversions with which a model was loaded, and will be saved. None if it was never loaded."""
    return getattr(model, "_weight_conversions", None)


def stacks_tensors(conversions: list[Any]) -> bool:
    """Whether they make one tensor of a numbered list of them, as of a layer's experts."""
    return any(
        ".*." in pattern for each in conversions if hasattr(each, "operations") for pattern in each.source_patterns
    )


@contextmanager
def saving_as_in_memory(model: Any) -> Iterator[None]:
    """Within the block, Transformers leaves the model's tensors as they are when it is asked for their saved form."""
    own = own_conversions(model)
    model._weight_conversions = []
    try:
        yield
    finally:
        model._weight_conversions = own


def on_saving(model: Any, shapes: Mapping[str, Shape], conversions: list[Any] | None = None) -> NameMap:
    """Returns what `save_pretrained` makes of tensors with these shapes, by default with the model's conversions.

    Tensors that it would alter, and not only move, keep their own names, under which Transformers loads them too.
    """
    if not _has_conversions():
        return NameMap()
    from transformers.core_model_loading import revert_weight_conversion

    from p2psync.tensors.rearranging.tracing import trace

    if conversions is not None:
        model = copy.copy(model)
        vars(model)["_weight_conversions"] = conversions
    try:
        names = trace(lambda tensors: revert_weight_conversion(model, tensors), shapes).names
    except Exception:  # a conversion may need values, or lack a reverse. Then `save_pretrained` fails as well
        return NameMap({name: name for name in shapes})
    return _without_partial(names, shapes)


def on_loading(
    model: Any,
    stored: Mapping[str, Shape],
    live: Mapping[str, Shape],
    conversions: list[Any] | None = None,
    only_renamed: Collection[str] = (),
) -> LoadedNames:
    """Returns how `from_pretrained` loads the `stored` tensors into the `live` ones, by default for a new model.

    Those in `only_renamed` are never joined or cut. Raises `MismatchError` if the conversion gives other shapes.
    """
    if not _has_conversions():
        return LoadedNames(NameMap({name: name for name in live if name in stored}), _ignored(model, stored, live))
    from p2psync.tensors.rearranging.tracing import trace

    loader = _Loader(model, live, conversions)
    try:
        traced = trace(lambda tensors: loader.convert(tensors, only_renamed), stored)
    except (RuntimeError, ValueError, LookupError, AttributeError) as error:
        raise MismatchError(f"Transformers cannot make {loader.converting!r} of its tensors ({error})") from error
    for name in traced.computed:
        raise MismatchError(f"Transformers computes {name!r} as it loads, so it cannot be written in place")
    for name, shape in traced.names.stored_shapes.items():
        if live.get(name, shape) != shape:
            raise MismatchError(f"tensor {name!r} has the shape {list(live[name])}, not {list(shape)}")
    ignored = _ignored(model, loader.unused.values(), live)
    names = traced.names.turned_round()
    return LoadedNames(names, {name for name, renamed in loader.unused.items() if renamed in ignored})


def renamer(model: Any, live: Mapping[str, object]) -> Callable[[str], str]:
    """Returns a map from any name of a tensor to the one that it is loaded under."""
    if not _has_conversions():
        return str
    loader = _Loader(model, live, None)
    return lambda name: name if name in live else loader.rename(name)[0]


def _has_conversions() -> bool:
    return find_spec("transformers.core_model_loading") is not None  # before release 5, a model is saved as it is


class _Loader:
    """Sends a checkpoint's tensors through a model's conversions, and notes those for which the model has no place."""

    def __init__(self, model: Any, live: Mapping[str, object], conversions: list[Any] | None) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        conversions = get_model_conversion_mapping(model) if conversions is None else copy.deepcopy(conversions)
        self._model = model
        self._live = live
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self.unused: dict[str, str] = {}  # each with the name that it would have had in memory
        self.converting = ""  # the live tensor that was worked on last

    def rename(self, name: str, may_convert: bool = True) -> tuple[str, str | None]:
        """Returns the name in memory, and the pattern of the converter that takes the tensor, if one does."""
        from transformers.core_model_loading import rename_source_key

        converters = self._converters if may_convert else []
        renamed, pattern = rename_source_key(
            name, self._renamings, converters, self._model.base_model_prefix, self._live
        )
        return (name, None) if renamed not in self._live and name in self._live else (renamed, pattern)

    def convert(self, tensors: dict[str, Any], only_renamed: Collection[str]) -> dict[str, Any]:
        from transformers.core_model_loading import dot_natural_key

        by_pattern = {pattern: each for each in self._converters for pattern in each.source_patterns}
        results = {}
        groups: dict[str, Any] = {}
        for name in sorted(tensors, key=dot_natural_key):  # the order of experts is that of their numbers
            renamed, pattern = self.rename(name, name not in only_renamed)
            if renamed not in self._live or renamed in results:
                self.unused[name] = renamed
            elif pattern is None:
                results[renamed] = tensors[name]
            else:
                if renamed not in groups:
                    groups[renamed] = copy.deepcopy(by_pattern[pattern])
                groups[renamed].add_tensor(renamed, name, pattern, tensors[name])
        for self.converting, group in groups.items():
            for name, result in group.convert(self.converting, model=self._model, config=self._model.config).items():
                results[name] = result[0] if isinstance(result, list) else result
        return results


def _ignored(model: Any, names: Collection[str], live: Collection[str]) -> set[str]:
    """Returns those of the names that the model's class does not expect, and does not mind either."""
    unexpected = {name for name in names if name not in live}
    report = SimpleNamespace(missing_keys=set(), unexpected_keys=unexpected.copy())
    if _has_conversions():
        model._adjust_missing_and_unexpected_keys(report)
    return unexpected - set(report.unexpected_keys)


def _without_partial(names: NameMap, shapes: Mapping[str, Shape]) -> NameMap:
    """Gives its own name back to each live tensor that is not all in `names`, and to those that it is joined with."""
    counts = {name: sum(piece.boxes.elements for piece in pieces) for name, pieces in names.pieces.items()}
    waiting = [name for name, shape in shapes.items() if name not in names.renames and counts.get(name) != prod(shape)]
    if not waiting:
        return names
    renames = dict(names.renames)
    kept = dict(names.pieces)
    while waiting:
        name = waiting.pop()
        renames[name] = name
        waiting += [other for piece in kept.pop(name, []) for other in names.live_names[piece.stored]]
    pieces = [piece for own in kept.values() for piece in own]
    return NameMap.of(renames, pieces, shapes, names.stored_shapes)
