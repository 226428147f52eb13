"""The names and layouts under which live tensors are published: those that `save_pretrained` would give them."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from p2psync.tensors.huggingface import conversions
from p2psync.tensors.huggingface.architecture import is_pretrained_model
from p2psync.tensors.huggingface.blueprint import Blueprint, blueprint_of_model
from p2psync.tensors.rearranging.name_map import NameMap, Shape
from p2psync.tensors.rearranging.storing import Named, Rearranger, stored_tensors
from p2psync.tensors.sharding.dtensors import copy_of
from p2psync.tensors.views import named_tensors
from p2psync.tensors.wrappers import unwrapped

_AS_THEY_ARE = NameMap()


class _Known(NamedTuple):
    """A model's map, and what it was worked out from."""

    shapes: Mapping[str, Shape] | None
    conversions: list[Any] | None
    names: NameMap


_known: WeakKeyDictionary[object, _Known] = WeakKeyDictionary()  # tracing takes seconds for the largest models


def names_for_model(model: Any, state: Mapping[str, Any] | None = None, splits_experts: bool = False) -> NameMap:
    """Returns how a Module's `state` is saved, or by default the tensors that its config describes.

    A model is saved in the form in which it was loaded. With `splits_experts`, one that was loaded with its experts
    joined is saved as a new model would be.
    """
    if not is_pretrained_model(model):
        return _AS_THEY_ARE
    own = conversions.own_conversions(model)
    if splits_experts and own is not None and not conversions.stacks_tensors(own) and _stacks_when_new(model):
        own = None
    if own == []:
        return _AS_THEY_ARE
    shapes = None if state is None else {name: getattr(value, "shape", ()) for name, value in state.items()}
    known = _known.get(model)
    if known is None or known.conversions is not own or known.shapes != shapes:
        blueprint = blueprint_of_model(model)
        names = conversions.on_saving(blueprint.model, blueprint.shapes if shapes is None else shapes, own)
        known = _Known(shapes, own, names)
        _known[model] = known
    return known.names


def _stacks_when_new(model: Any) -> bool:
    blueprint = blueprint_of_model(model)
    stacks = (name for name, shape in blueprint.shapes.items() if len(shape) == 3 and "experts" in name)
    return any(len(blueprint.saved.stored_names(name)) > 1 for name in stacks)


def saved_tensors(model: object) -> dict[str, Any]:
    """Returns all a Module's tensors under their checkpoint's names. They are views, but for any that are joined."""
    state = dict(named_tensors(model))
    return stored_tensors(names_for_model(unwrapped(model), state), state)


def names_for_mapping(blueprint: Blueprint | None, names: Iterable[str]) -> NameMap:
    """Returns how tensors that come without their model are saved. They may be in that form already."""
    if blueprint is None or blueprint.saved.is_identity or not any(map(blueprint.is_only_live, names)):
        return _AS_THEY_ARE
    return blueprint.saved


def is_unclear(blueprint: Blueprint, name: str) -> bool:
    """Whether a checkpoint has a tensor of this name, and memory another."""
    saved = blueprint.saved
    return saved.has_live(name) and name in saved.live_names and saved.renames.get(name) != name


def only_moves_values(blueprint: Blueprint, names: Collection[str]) -> bool:
    """Whether these tensors are saved in other layouts under the same names, so that names cannot tell them apart."""
    return not any(map(blueprint.is_only_live, names)) and any(is_unclear(blueprint, name) for name in names)


def in_saved_form(blueprint: Blueprint, pairs: Iterable[Named]) -> Iterator[list[Named]]:
    """Converts a stream whose tensors may each be in either form. Each list is valid until the next is asked for.

    A tensor whose name is unclear is copied, and waits for the first whose name is of only one form.
    """
    saved = blueprint.saved
    rearranger = Rearranger(saved, is_transient=True)
    is_live: bool | None = None
    waiting: list[Named] = []
    for name, value in pairs:
        if is_live is None and saved.has_live(name) != (name in saved.live_names):
            is_live = saved.has_live(name)
            yield from rearranger.convert(waiting) if is_live else [waiting]
            waiting = []
        if is_live is None and is_unclear(blueprint, name):
            waiting.append((name, copy_of(name, value)))
        elif is_live or not is_unclear(blueprint, name):
            yield from rearranger.convert([(name, value)])
        else:
            yield [(name, value)]
    yield waiting
    rearranger.check_complete()
