"""Deciding which layers of a model are quantised, and what its config must say of that."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary, proxy

from p2psync.codec.dtypes import CASTABLE
from p2psync.codec.table import Entry
from p2psync.tensors.errors import UnsignableError
from p2psync.tensors.huggingface.blueprint import Blueprint
from p2psync.tensors.quantising import formats
from p2psync.tensors.quantising.config import stating_quantisation
from p2psync.tensors.quantising.formats import QuantisedLayer, QuantizeName
from p2psync.tensors.quantising.linear_layers import decoder_weights, family_of, is_split_on_loading
from p2psync.tensors.rearranging.name_map import Shape

_LAYER_OF_EXPERTS = re.compile(r"\.([0-9]+)\.(\w+\.)*experts\.")
_FP8_ALIGNMENT = 16  # of rows and columns, which the fp8 kernels of GPUs need


class _LayerChoice:
    """Which of an architecture's weights a format takes. It follows from the config alone, so all ranks agree."""

    def __init__(self, blueprint: Blueprint, format_name: QuantizeName, keep_dtype: tuple[str, ...]) -> None:
        self._blueprint: Blueprint = proxy(blueprint)  # which is this choice's key among those that are kept
        self._format = format_name
        families: dict[str, list[str]] = defaultdict(list)
        for name in decoder_weights(blueprint.model):
            families[family_of(name)].append(name)
        self.candidates = {name for names in families.values() for name in names}
        wanted = [
            names for names in families.values() if not any(blueprint.is_named_by(keep_dtype, name) for name in names)
        ]
        self.unfit: dict[str, str] = {}  # each weight that is left whole for its shape, with the reason
        self.chosen: set[str] = set()
        for names in wanted:
            if reason := next(filter(None, map(self._why_unfit, names)), None):
                self.unfit |= dict.fromkeys(names, reason)
            else:
                self.chosen.update(names)
        # One stored tensor may be made of several weights, and is quantised only if they all are.
        self.chosen = {name for name in self.chosen if self.chosen.issuperset(self._stored_with(name))}
        widths = {blueprint.shapes[name][-1] for name in self.chosen}
        self.group = next((size for size in formats.INT4_GROUPS if not any(width % size for width in widths)), 0)

    def takes(self, shape: Shape) -> bool:
        """Whether the format can hold a matrix of this shape."""
        if self._format == "int4":
            return shape[1] % formats.INT4_GROUPS[-1] == 0
        return shape[0] % _FP8_ALIGNMENT == shape[1] % _FP8_ALIGNMENT == 0

    def _stored_with(self, name: str) -> Iterable[str]:
        saved = self._blueprint.saved
        return (other for stored in saved.stored_names(name) for other in saved.live_names[stored])

    def _why_unfit(self, name: str) -> str | None:
        saved = self._blueprint.saved
        own_shape = self._blueprint.shapes[name]
        for stored in saved.stored_names(name) or [name]:
            shape = saved.stored_shapes.get(stored, own_shape)
            if len(shape) != 2 or shape[1] != own_shape[-1] or not stored.endswith(".weight"):
                return "its checkpoints do not hold it as linear layers"
            if not self.takes(shape):
                needs = (
                    "a width that is a multiple of 32" if self._format == "int4" else "sides that are multiples of 16"
                )
                return f"it is {shape[0]} by {shape[1]}, and {self._format} needs {needs}"
        return None


_choices: WeakKeyDictionary[Blueprint, dict[object, _LayerChoice]] = WeakKeyDictionary()


def _choice_for(blueprint: Blueprint, format_name: QuantizeName, keep_dtype: tuple[str, ...]) -> _LayerChoice:
    """Keeps the choice for as long as the blueprint lives, and no longer, since that may hold the user's model."""
    known = _choices.setdefault(blueprint, {})
    if (format_name, keep_dtype) not in known:
        known[format_name, keep_dtype] = _LayerChoice(blueprint, format_name, keep_dtype)
    return known[format_name, keep_dtype]


class QuantisationPlan:
    """Says how each tensor of one version is quantised, if it is, and afterwards rewrites the version's config.

    `LiveWeightsReader` and `QuantisedCheckpoint` ask it about every tensor, under the name that a checkpoint gives it.
    """

    def __init__(self, format_name: QuantizeName, blueprint: Blueprint | None, keep_dtype: Sequence[str]) -> None:
        if blueprint is None:
            raise UnsignableError(
                "quantize must ask Transformers which layers are linear, so it needs a model of Transformers, or the "
                "config.json of an architecture that Transformers has, in the checkpoint's folder or in files (--files)"
            )
        if format_name != "fp8-block" and is_split_on_loading(blueprint.model):
            raise UnsignableError(
                f"Transformers would look for this model's experts under other names in a checkpoint in {format_name}, "
                "and load it without them: use quantize='fp8-block'"
            )
        self.format: QuantizeName = format_name
        self._blueprint = blueprint
        self._choice = _choice_for(blueprint, format_name, tuple(keep_dtype))
        self._left_whole: set[str] = set()
        self._partial: QuantisedLayer | None = None  # the first that has partial blocks
        self._has_quantised = False
        self._absent = self._choice.chosen.copy()  # the chosen weights that the version has not brought yet

    def layer_for(self, entry: Entry) -> QuantisedLayer | None:
        """Returns how a tensor, in the dtype in which it would travel, is quantised. None if it stays as it is."""
        if len(entry.shape) < 2:
            return None
        live_names = self._blueprint.live_names(entry.name)
        self._absent.difference_update(live_names)
        is_chosen = self._choice.chosen.issuperset(live_names)
        if is_chosen and entry.dtype not in CASTABLE:
            raise UnsignableError(f"{entry.name!r} is quantised already: leave quantize (--quantize) out")
        is_matrix = len(entry.shape) == 2 and entry.name.endswith(".weight") and entry.size
        if not (is_chosen and is_matrix and self._fits(entry.shape)):
            self._left_whole.add(entry.name)
            return None
        layer = formats.layer_in(self.format, entry, self._choice.group)
        self._has_quantised = True
        if self._partial is None and (layer.shape[0] % layer.block[0] or layer.shape[1] % layer.block[1]):
            self._partial = layer
        return layer

    def notes(self) -> tuple[list[str], bool]:
        """Returns what `stated_in` must know of this rank's tensors, if ranks hold different ones."""
        return sorted(self._left_whole), self._has_quantised

    def take_notes(self, left_whole: list[str], has_quantised: bool) -> None:
        self._left_whole.update(left_whole)
        self._has_quantised |= has_quantised
        self._absent.clear()  # another rank may have them

    def stated_in(self, config: bytes) -> bytes:
        """Returns the config with its `quantization_config`. Call it after the last `layer_for`."""
        if not self._has_quantised:
            cause = next((f"{name!r} is unfit, as {why}" for name, why in self._choice.unfit.items()), None)
            raise UnsignableError(
                f"quantize={self.format!r} finds no layer to quantise: "
                f"{cause or 'the language model has no torch.nn.Linear outside keep_dtype, under the names given'}"
            )
        return stating_quantisation(config, self.format, self._choice.group, self._ignored_layers())

    def warnings(self) -> list[str]:
        """Returns what the user may not expect of the result."""
        lines = []
        if self._absent:
            lines.append(
                f"the config's model has {_some_of(sorted(self._absent))}, which these weights lack, so quantize may "
                "have passed over layers. Is the config that of another model?"
            )
        if unfit := self._choice.unfit:
            why = next(iter(unfit.values()))
            lines.append(
                f"quantize leaves {_some_of(list(unfit))} whole, as {why}. The config lists what is left whole"
            )
        if hard := self._hard_for_transformers():
            lines.append(
                f"Transformers joins or cuts {_some_of(hard)} as it loads, and its from_pretrained may fail to in a "
                f"checkpoint in {self.format}. If it does, use quantize='fp8', or write a plain model with apply"
            )
        if self._partial is not None:
            rows, columns = self._partial.shape
            lines.append(
                f"{self._partial.name!r} is {rows} by {columns}, so its last blocks are partial. Transformers on a CPU "
                "may refuse such a layer, and vLLM refuses one that it joins with others. If so, use quantize='fp8'"
            )
        return lines

    def _hard_for_transformers(self) -> list[str]:
        """It cuts blocks and shapes like weights, and under int4 it takes all that it joins to be packed."""
        if self.format == "fp8":
            return []
        saved = self._blueprint.saved
        chosen = self._choice.chosen
        cut = [name for name in chosen if any(len(saved.live_names[each]) > 1 for each in saved.stored_names(name))]
        whole = self._blueprint.shapes.keys() - chosen if self.format == "int4" else ()
        return sorted(cut + [name for name in whole if len(saved.stored_names(name)) > 1])

    def _fits(self, shape: Shape) -> bool:
        return self._choice.takes(shape) and not (self.format == "int4" and shape[1] % self._choice.group)

    def _ignored_layers(self) -> tuple[str, ...]:
        """Names each layer that has a matrix and is not quantised. Loaders go by either of its names."""
        blueprint = self._blueprint
        live = {name for name, shape in blueprint.shapes.items() if len(shape) > 1} - self._choice.chosen
        stored = {stored for name in live for stored in blueprint.saved.stored_names(name)}
        names = live | stored | self._left_whole
        # A layer's own name covers those inside it, so one that only has a matrix among its parameters is left out.
        weights = (name for name in names if name.endswith(".weight") or name in self._choice.candidates)
        ignored = {name.rpartition(".")[0] for name in weights}
        if self.format != "fp8-block":
            # vLLM asks about a layer's experts under names of its own, like "experts.0.gate_proj".
            layers = filter(None, map(_LAYER_OF_EXPERTS.search, self._choice.candidates - self._choice.chosen))
            ignored |= {rf"re:.*\.{layer[1]}\.(\w+\.)*experts\." for layer in layers}
        return tuple(sorted(ignored))


def _some_of(names: Sequence[str]) -> str:
    return repr(names[0]) if len(names) == 1 else f"{names[0]!r} and {len(names) - 1} more"
