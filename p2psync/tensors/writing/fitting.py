"""Working out what each of a model's live tensors holds of a version, or why the model does not fit."""

from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from p2psync.checkpoint.ties import table_of_groups, with_implied_head
from p2psync.codec.dtypes import CASTABLE
from p2psync.codec.table import Entry, Table, describe_misfit
from p2psync.errors import MismatchError
from p2psync.tensors import views
from p2psync.tensors.casting.roundable import roundable
from p2psync.tensors.described import DescribedTensors
from p2psync.tensors.huggingface.architecture import architecture_of
from p2psync.tensors.huggingface.config_json import ADAPTER_CONFIG, CONFIG, parse_config, states_quantisation
from p2psync.tensors.quantising.dequantising import quantised_layers
from p2psync.tensors.quantising.formats import QuantisedLayer
from p2psync.tensors.rearranging.name_map import BoxPair, Shape
from p2psync.tensors.sharding.dtensors import LocalShard
from p2psync.tensors.wrappers import has_peft_config
from p2psync.tensors.writing.readings import Reading, readings

_ONLY_DTYPES_DIFFER = (
    ". Hold it in the version's dtype: only quantisation scales, and what the Transformers that is installed here"
    " loads in fp32, may be held in the swarm's narrower one"
)
_QUANTISED = ". The version is quantised: hold its layers as its folder is loaded, or as the model's plain weights"
_ADAPTER = ". The version is a PEFT adapter: apply it to a PeftModel, or have the trainer publish merged weights"


class Holding(NamedTuple):
    """A live tensor, or a box of it, and the version's tensor of which it holds all or a part."""

    name: str  # in the version
    number: int  # of the live tensor
    boxes: BoxPair | None  # None if the two tensors are one
    entry: Entry  # as the version stores it. For a `layer`, it is that of the weights, which are not stored
    dtype: str  # the live tensor's
    layer: QuantisedLayer | None = None  # if it holds the weights that this stands for


class Fit(NamedTuple):
    """How a model holds a version."""

    holdings: list[Holding]  # memory that has several names is in it once
    must_be_equal: list[tuple[Entry, Entry]]  # tied in the model, and not in the version
    rounded: list[Holding]  # those that hold the version less precisely


class Fitter:
    """Tries each way of reading a version's names on one set of live tensors, for a new `ModelWriter`."""

    def __init__(
        self, live: DescribedTensors, shards: Mapping[str, LocalShard], table: Table, files: Mapping[str, bytes]
    ) -> None:
        self._live = live
        self._files = files
        self._config = files.get(CONFIG)
        self._table = with_implied_head(table, self._config)
        self._layers = quantised_layers(table, self._config)
        own_shards = list(map(shards.get, live.structure.names))
        pairs = zip(live.structure.entries, own_shards, strict=True)
        self._entries = [entry if shard is None else shard.entry for entry, shard in pairs]
        self._memories: list[Hashable] = [  # equal for tied tensors
            live.ties.get(number, number) if shard is None else shard.identity
            for number, shard in enumerate(own_shards)
        ]

    def fit(self, model: object, version: int) -> Fit:
        """Raises `MismatchError` with the fault of the reading that comes closest. `model` is the Module, if any."""
        shapes: dict[str, Shape] = {entry.name: entry.shape for entry in self._entries}
        faults = []
        for read in readings(model, shapes, self._table, self._layers, self._files):
            try:
                reading = read()
            except MismatchError as error:
                faults.append((0, str(error)))
                continue
            try:
                return self._fit(reading)
            except MismatchError as error:
                faults.append((self._count_strange_names(reading), str(error)))
        fault = min(faults, key=lambda each: each[0])[1]
        if ADAPTER_CONFIG in self._files and not has_peft_config(model):
            fault += _ADAPTER
        raise MismatchError(f"the model does not fit version {version}: {fault}")

    def _count_strange_names(self, reading: Reading) -> int:
        return sum(not self._table.tensor(name) and name not in self._layers for name, _, _ in self._places(reading))

    def _places(self, reading: Reading) -> Iterator[tuple[str, int, BoxPair | None]]:
        """Yields a version's name, a live tensor's number and its box. One that holds nothing has its own name."""
        names = reading.names
        for number, name in enumerate(self._live.structure.names):
            if name in names.pieces:
                yield from ((piece.stored, number, piece.boxes) for piece in names.pieces[name])
            elif name in names.renames or name not in reading.left_alone:
                yield names.renames.get(name, name), number, None

    def _fit(self, reading: Reading) -> Fit:
        places = list(self._places(reading))
        dequantised = {
            name: Entry(name, self._entries[number].dtype, self._layers[name].shape)
            for name, number, _ in places
            if name in self._layers and self._entries[number].dtype in CASTABLE
        }
        expected = self._expected(reading, {name for name, _, _ in places}, dequantised)
        held = {self._memories[number] for name, number, _ in places if expected.tensor(name)}
        places = [place for place in places if expected.tensor(place[0]) or self._memories[place[1]] not in held]
        own = self._own_table(reading, places)
        if misfit := describe_misfit(expected, own, set(own.names())):
            raise MismatchError(misfit + (_QUANTISED if states_quantisation(parse_config(self._config)) else ""))

        firsts: dict[Hashable, Holding] = {}
        must_be_equal = []
        for name, number, boxes in places:
            entry = expected.tensor(name)
            assert entry is not None
            layer = self._stored(self._layers[name]) if name in dequantised else None
            holding = Holding(name, number, boxes, entry, self._entries[number].dtype, layer)
            first = firsts.setdefault((self._memories[number], boxes), holding)
            pairs = zip(_sources(first), _sources(holding), strict=False)
            must_be_equal += [(one, other) for one, other in pairs if one != other]
        holdings = list(firsts.values())
        return Fit(holdings, must_be_equal, self._check_dtypes(holdings))

    def _expected(self, reading: Reading, held: set[str], dequantised: Mapping[str, Entry]) -> Table:
        """Returns the tensors that the model must hold. Of a dequantised layer, it need only have the weights."""
        table = self._table
        if not (reading.passed_over or dequantised):
            return table
        parts = {entry.name for name in dequantised for entry in self._layers[name].entries}
        left_out = ((reading.passed_over | parts) - held) | dequantised.keys()
        groups = [[entry] for entry in dequantised.values()]
        for stored in table.tensors.values():
            groups.append([replace(stored, name=name) for name in table.names_of(stored.name) if name not in left_out])
        return table_of_groups(groups)

    def _own_table(self, reading: Reading, places: list[tuple[str, int, BoxPair | None]]) -> Table:
        """Returns the model's tensors as the version would have them. A shard or a piece stands for the whole."""
        known: dict[str, tuple[Entry, Hashable]] = {}
        for name, number, boxes in places:
            entry = self._entries[number]
            shape = entry.shape if boxes is None else reading.names.stored_shapes[name]
            known.setdefault(name, (Entry(name, entry.dtype, shape), (self._memories[number], boxes)))
        return views.table_of(dict.fromkeys(known), known=known)

    def _stored(self, layer: QuantisedLayer) -> QuantisedLayer:
        """Returns the layer with the entries under which its tensors are stored, since equal ones may be tied."""
        return layer._replace(values=self._entry(layer.values.name), scales=self._entry(layer.scales.name))

    def _entry(self, name: str) -> Entry:
        return self._table.tensors[self._table.ties.get(name, name)]

    def _check_dtypes(self, holdings: list[Holding]) -> list[Holding]:
        """Raises unless each tensor is held exactly, or may be held rounded. Returns the latter."""
        differing = [holding for holding in holdings if holding.dtype != holding.entry.dtype]
        rounded = [holding for holding in differing if not self._may_be_widened(holding)]
        allowed = roundable(self._table, self._config) if rounded else {}  # an exact model never waits for Transformers
        for name, _, _, entry, dtype, _ in rounded:
            if allowed.get(name) != dtype:
                fault = f"tensor {name!r} is {replace(entry, dtype=dtype).describe()}, not {entry.describe()}"
                raise MismatchError(fault + ("" if self._config is None else _ONLY_DTYPES_DIFFER))
        return rounded

    def _may_be_widened(self, holding: Holding) -> bool:
        """Whether it is in fp32, which loses nothing, because that is how PEFT or Transformers loads this tensor."""
        if holding.dtype != "F32" or holding.entry.dtype not in ("BF16", "F16"):
            return False
        if ADAPTER_CONFIG in self._files:
            return True
        config = self._config
        return config is not None and architecture_of(config, holding.entry.dtype).dtype_of(holding.name) == "F32"


def _sources(holding: Holding) -> list[Entry]:
    return [holding.entry] if holding.layer is None else [holding.layer.values, holding.layer.scales]
