"""A checkpoint as a publisher with `quantize` sends it."""

import threading
from collections.abc import Sequence

import torch

from p2psync.bounded import BoundedDict
from p2psync.checkpoint.reader import file_entry
from p2psync.checkpoint.ties import table_of_groups
from p2psync.codec.dtypes import Array, as_bytes
from p2psync.codec.table import Entry, Source, read_range
from p2psync.tensors import views
from p2psync.tensors.errors import UnsignableError
from p2psync.tensors.huggingface.blueprint import blueprint_of
from p2psync.tensors.huggingface.config_json import ADAPTER_CONFIG, CONFIG, config_of, parse_config, states_quantisation
from p2psync.tensors.quantising.formats import UNQUANTISABLE_ADAPTER, QuantisedLayer, QuantizeName
from p2psync.tensors.quantising.plan import QuantisationPlan
from p2psync.tensors.quantising.quantiser import LayerJob, Quantiser

_LAYERS_KEPT = 4  # threads read a few segments ahead, and a layer's tensors lie together


class QuantisedCheckpoint:
    """A `Source` over another, for `publish` and `profile`. It quantises a layer when that is first read.

    `config` stands in if the checkpoint has none of its own.
    """

    def __init__(
        self, source: Source, format_name: QuantizeName, keep_dtype: Sequence[str], config: bytes | None
    ) -> None:
        self.source = source
        table = source.table
        if ADAPTER_CONFIG in table.files:
            raise UnsignableError(UNQUANTISABLE_ADAPTER)
        if states_quantisation(parse_config(config_of(source))):
            raise UnsignableError("this checkpoint is quantised already: leave quantize (--quantize) out")
        config = config_of(source) or config
        self.plan = QuantisationPlan(format_name, blueprint_of(config), keep_dtype)
        self.layers: list[QuantisedLayer] = []
        groups = [[entry] for name, entry in table.files.items() if name != CONFIG]
        for stored in table.tensors.values():
            entries = [Entry(name, stored.dtype, stored.shape) for name in table.names_of(stored.name)]
            layers = list(map(self.plan.layer_for, entries))
            self.layers += filter(None, layers)
            groups.append([entry for entry, layer in zip(entries, layers, strict=True) if layer is None])
        self._layer_with = {entry: layer for layer in self.layers for entry in layer.entries}
        self._config = self.plan.stated_in(config or b"")
        groups += [[entry] for entry in [*self._layer_with, file_entry(CONFIG, self._config)]]
        self.table = table_of_groups(groups)
        self._recent: BoundedDict[str, dict[str, Array]] = BoundedDict(_LAYERS_KEPT)
        self._lock = threading.Lock()

    def read(self, index: int) -> Array:
        entry, start, size, *_ = self.table.segments[index]
        if entry in self._layer_with:
            return self._contents_of(self._layer_with[entry])[entry.name][start : start + size]
        if entry.is_file and entry.name == CONFIG:
            return as_bytes(self._config)[start : start + size]
        stored = self.source.table.counterpart(entry)
        assert stored is not None
        return read_range(self.source, stored, start, size)

    def weights_of(self, layer: QuantisedLayer) -> torch.Tensor:
        """Returns a layer as it is before it is quantised."""
        stored = self.source.table.tensor(layer.name)
        assert stored is not None
        weights = views.empty_for(stored)
        content = views.bytes_of(weights)
        for index in self.source.table.spans[stored]:
            segment = self.source.table.segments[index]
            content[segment.start : segment.start + segment.size] = self.source.read(index)
        return weights

    def _contents_of(self, layer: QuantisedLayer) -> dict[str, Array]:
        with self._lock:
            if layer.name not in self._recent:
                weights = self.weights_of(layer)
                jobs = [LayerJob(layer, weights, weights.dtype)]
                quantiser = Quantiser()  # its own, since the results must outlast the next layer's
                quantiser.measure(jobs, 1)
                self._recent[layer.name] = {name: views.bytes_of(each) for name, each in quantiser.encode(jobs, 1)}
            return self._recent[layer.name]
