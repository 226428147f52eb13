"""The ways in which a version's names may correspond to a model's, in the order in which they are tried."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from p2psync.codec.table import Table
from p2psync.tensors.huggingface import adapters, conversions
from p2psync.tensors.huggingface.architecture import is_pretrained_model
from p2psync.tensors.huggingface.blueprint import Blueprint, blueprint_of, blueprint_of_model
from p2psync.tensors.huggingface.config_json import ADAPTER_CONFIG, CONFIG, parse_config
from p2psync.tensors.huggingface.saved_names import only_moves_values
from p2psync.tensors.quantising.formats import QuantisedLayer
from p2psync.tensors.rearranging.name_map import NameMap, Shape
from p2psync.tensors.wrappers import has_peft_config, named_as_in, unwrapped, with_plain_names


class Reading(NamedTuple):
    """One such correspondence. The model may still not fit."""

    names: NameMap
    passed_over: frozenset[str] = frozenset()  # the version's tensors that the model need not have
    left_alone: frozenset[str] = frozenset()  # the model's tensors that the version need not have


def readings(
    model: object,
    live: dict[str, Shape],
    table: Table,
    layers: Mapping[str, QuantisedLayer],
    files: Mapping[str, bytes],
) -> Iterator[Callable[[], Reading]]:
    """Yields a function for each, which may raise `MismatchError`. Transformers is asked only when it has to be.

    `model` is the Module that has the `live` tensors, if there is one. `layers` are the version's quantised ones.
    """
    model = unwrapped(model)
    if ADAPTER_CONFIG in files and has_peft_config(model):
        yield partial(_as_an_adapter, model, live, table, files[ADAPTER_CONFIG])
        return
    blueprint = blueprint_of_model(model) if is_pretrained_model(model) else None
    if blueprint is None or not only_moves_values(blueprint, live):
        yield partial(_as_they_are, live, table)
    blueprint = blueprint or blueprint_of(files.get(CONFIG))
    if blueprint is None:
        return

    stored = {name: entry.shape for name in table.names() if (entry := table.tensor(name))}
    weights = {name: layer.shape for name, layer in layers.items()}
    scales = {entry.name for layer in layers.values() for entry in layer.entries} - weights.keys()
    yield partial(_as_loaded, blueprint, live, stored | weights, None, scales)
    if own := conversions.own_conversions(model):  # a quantiser's, or those of a `key_mapping`
        yield partial(_as_loaded, blueprint, live, stored, own, set())
    if not is_pretrained_model(model) and any(map(blueprint.is_only_live, stored)):
        yield partial(_as_saved, blueprint, live)


def _as_they_are(live: dict[str, Shape], table: Table) -> Reading:
    return Reading(NameMap({name: spelt for spelt, name in named_as_in(table, {name: name for name in live}).items()}))


def _as_loaded(
    blueprint: Blueprint, live: dict[str, Shape], stored: dict[str, Shape], own: list[Any] | None, scales: set[str]
) -> Reading:
    """The model is as Transformers holds it, and takes the version as `from_pretrained` would."""
    plain = with_plain_names(live)
    loaded = conversions.on_loading(blueprint.model, stored, plain, own, only_renamed=scales)
    given = dict(zip(plain, live, strict=True))
    unsaved = set(blueprint.model._keys_to_ignore_on_save or ()) & plain.keys()
    return Reading(
        _with_live_names(loaded.names, given), frozenset(loaded.ignored), frozenset(given[name] for name in unsaved)
    )


def _as_saved(blueprint: Blueprint, live: dict[str, Shape]) -> Reading:
    """The tensors have a checkpoint's names, and the version has those in memory."""
    names = blueprint.saved.turned_round()
    fitting = {name: pieces for name, pieces in names.pieces.items() if live.get(name) == names.live_shapes[name]}
    return Reading(NameMap(names.renames, fitting, names.live_shapes, names.stored_shapes))


def _as_an_adapter(model: object, live: dict[str, Shape], table: Table, config: bytes) -> Reading:
    """The version is the model's active adapter, and its base stays as it is."""
    renames = adapters.adapter_names(model, live, table.names())
    adapters.check_computes_alike(model, parse_config(config))
    return Reading(NameMap(renames), left_alone=frozenset(live))


def _with_live_names(names: NameMap, given: Mapping[str, str]) -> NameMap:
    """Returns the map with the live names as they were given, with their wrappers' parts."""
    renames = {given[name]: stored for name, stored in names.renames.items() if name in given}
    pieces = {given[name]: own for name, own in names.pieces.items() if name in given}
    return NameMap(renames, pieces, stored_shapes=names.stored_shapes)
