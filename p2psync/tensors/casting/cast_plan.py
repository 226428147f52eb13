"""Deciding the dtype that each tensor travels in. Dtypes have safetensors' names."""

from collections.abc import Iterable, Mapping, Sequence

from p2psync.codec.dtypes import BITS, CASTABLE
from p2psync.codec.table import Entry, Table
from p2psync.tensors.casting import scales
from p2psync.tensors.huggingface.architecture import Architecture, architecture_of
from p2psync.tensors.huggingface.blueprint import is_named_by
from p2psync.tensors.huggingface.config_json import parse_config, states_quantisation

_UNKNOWN = Architecture()


class CastPlan:
    """Decides the dtypes of one version's tensors: `target`, but for those that must stay as they are or in fp32.

    `LiveWeightsReader` and `CastCheckpoint` follow it, and `roundable` asks it what a cast would have spared.
    Call `notice` before `dtype_for`. Afterwards, `doubt` and `is_blind` say whether the user needs a warning.
    """

    def __init__(
        self,
        target: str,
        keep_dtype: Sequence[str],
        config: bytes | None,
        models: Mapping[str, Architecture] | None = None,
    ) -> None:
        """`models` are live models of Transformers, by the prefix of their names. Without any, `config` is asked."""
        self.target = target
        self._keep_dtype = tuple(keep_dtype)
        self._config = config
        self._models = models or {}
        self._is_quantised = states_quantisation(parse_config(config))
        self._quantised_layers: set[str] = set()
        self.doubt: str | None = None  # why a tensor was rounded without Transformers' word for it
        self.is_blind = False  # one was rounded with no config to ask about

    def decides_as(self, other: "CastPlan") -> bool:
        """Whether both give the same tensors the same dtypes."""
        if (self.target, self._keep_dtype, self._config) != (other.target, other._keep_dtype, other._config):
            return False
        if list(self._models) != list(other._models):
            return False
        return all(map(Architecture.answers_as, self._models.values(), other._models.values()))

    def take_doubts_from(self, other: "CastPlan") -> None:
        """For when the other's answers are used, and this one is not asked."""
        self.doubt = other.doubt
        self.is_blind = other.is_blind

    def notice(self, entries: Iterable[Entry]) -> None:
        """Notes which layers are quantised, since that tells which of their other tensors are scales."""
        self._quantised_layers.update(scales.layer_of(entry.name) for entry in entries if scales.is_quantised(entry))

    def dtype_for(self, entry: Entry) -> str:
        """Returns the dtype in which the tensor travels, and notes any doubt about rounding it."""
        if entry.dtype not in CASTABLE or self._is_kept(entry.name) or self.is_scale(entry.name):
            return entry.dtype
        architecture, name = self._locate(entry.name)
        dtype = architecture.dtype_of(name) or self.target
        if dtype != entry.dtype and BITS[dtype] <= BITS[entry.dtype]:
            self.doubt = self.doubt or architecture.doubt
            # A LoRA factor is no tensor of the architecture, so a config would have nothing to say of it.
            self.is_blind |= not self._models and self._config is None and ".lora_" not in name
        return dtype

    def is_scale(self, name: str) -> bool:
        is_in_quantised_layer = self._is_quantised or scales.layer_of(name) in self._quantised_layers
        if not (scales.is_scale(name) or (is_in_quantised_layer and scales.may_be_scale(name))):
            return False
        return not self._is_of_the_architecture(name)

    def is_undecided(self, entry: Entry) -> bool:
        """Whether a tensor that is still to come could show this one to be a scale, and so not to be cast."""
        if entry.dtype not in CASTABLE or entry.dtype == self.target or not scales.may_be_scale(entry.name):
            return False
        return not self.is_scale(entry.name) and not self._is_of_the_architecture(entry.name)

    def is_buffer(self, name: str) -> bool:
        architecture, own_name = self._locate(name)
        declared = architecture.declared(own_name)
        return declared is not None and declared.is_buffer

    def _is_kept(self, name: str) -> bool:
        architecture, own_name = self._locate(name)
        return is_named_by(self._keep_dtype, name, architecture.config if own_name == name else None)

    def _is_of_the_architecture(self, name: str) -> bool:
        """Whether Transformers' model has this tensor. That model is built unquantised, so it has no scales."""
        architecture, own_name = self._locate(name)
        return architecture.declared(own_name) is not None

    def _locate(self, name: str) -> tuple[Architecture, str]:
        """Returns the architecture that a tensor belongs to, and its name there."""
        if not self._models:
            if self._config is None:
                return _UNKNOWN, name
            return architecture_of(self._config, self.target), name
        for prefix, architecture in self._models.items():
            if name.startswith(prefix):
                return architecture, name.removeprefix(prefix)
        return _UNKNOWN, name


def describe_doubt(doubt: str) -> str:
    return (
        f"{doubt}, so the cast may round tensors that must stay in fp32, such as the router of a mixture of experts."
        " Name any such in keep_dtype (--keep-dtype)"
    )


def describe_unused_globs(globs: Iterable[str], table: Table, config: bytes | None) -> list[str]:
    """Returns a line for each glob of `keep_dtype` that matches none of a version's tensors, under either name."""
    return [
        f"{glob!r} in keep_dtype (--keep-dtype) matches no tensor: it must match a whole name, as '*.norm.*' would"
        for glob in globs
        if not any(is_named_by([glob], name, config) for name in table.names())
    ]
