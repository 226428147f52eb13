"""Whether vLLM can hold a version exactly, and whether it can take a later one without a restart."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping

from p2psync.checkpoint.ties import HEAD
from p2psync.codec.dtypes import CASTABLE
from p2psync.codec.table import Entry, Table, describe_misfit
from p2psync.errors import EngineError
from p2psync.integrations.serving.adapter_base import check_initialisation
from p2psync.integrations.serving.engine import RestartNeeded
from p2psync.integrations.serving.quantised_versions import check_fp8_scales
from p2psync.integrations.serving.startup_files import StartupFiles, read_config
from p2psync.integrations.vllm.messages import VllmSettings
from p2psync.ipc.lease import Lease
from p2psync.tensors.huggingface.config_json import ADAPTER_CONFIG, CONFIG

_BASE = "base_model_name_or_path"
_ADAPTER_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")


def is_exact(dtype: str, held_as: str) -> bool:
    """Whether `held_as` can hold every value of `dtype`. Both are torch's names."""
    return dtype == held_as or (held_as == "float32" and dtype != "float64")


def find_rounded(entries: Mapping[str, Entry], parameters: Mapping[str, str], dtype: str) -> dict[str, str]:
    """The tensors that vLLM holds less precisely, each with the dtype that it holds it in, as torch names that.

    Loaders rename and fuse, so a tensor is matched to parameters by the end of its name.
    """

    def kind(name: str) -> tuple[str, ...]:
        length = 2 if name.endswith((".weight", ".bias")) else 1
        return tuple(name.split(".")[-length:])

    kept: dict[tuple[str, ...], set[str]] = {}
    for name, own in parameters.items():
        kept.setdefault(kind(name), set()).add(own)
    rounded = {}
    for name, entry in entries.items():
        is_ignored = entry.dtype not in CASTABLE or "rotary_emb." in name  # vLLM computes those itself
        held_as = {parameters[name]} if name in parameters else kept.get(kind(name), {dtype})
        if not (is_ignored or any(is_exact(CASTABLE[entry.dtype], each) for each in held_as)):
            rounded[name] = dtype if dtype in held_as else min(held_as)
    return rounded


class VllmVersion:
    """A version's tensors and startup files, without its values.

    `VllmEngine` keeps the one that vLLM started with, and compares each later version with it.
    """

    def __init__(self, lease: Lease) -> None:
        assert lease.weights is not None
        self.table = lease.weights.table
        self.version = lease.position.version
        self.is_adapter = ADAPTER_CONFIG in self.table.files
        self.config = read_config(lease, ADAPTER_CONFIG if self.is_adapter else CONFIG)
        if self.is_adapter:
            check_initialisation(self.config)
        self._files = StartupFiles(lease)
        self._check_head(lease)
        check_fp8_scales(self.table, "vLLM")
        self._check_expert_layout()

    @property
    def architecture(self) -> Hashable:
        return tuple(self.table.tensors.values())

    @property
    def adapter_rank(self) -> int:
        matches = [(_ADAPTER_TENSOR.fullmatch(name), entry) for name, entry in self.table.tensors.items()]
        return max((min(entry.shape, default=1) for match, entry in matches if match), default=1)

    def check_precision(self, settings: VllmSettings) -> None:
        """Raises if a vLLM with these settings would quantise or round the version."""
        is_quantized = "quantization_config" in self.config or any("quant" in name for name in self.table.files)
        if settings.quantization and not (is_quantized or self.is_adapter):
            raise EngineError(
                f"vLLM would quantise version {self.version} to {settings.quantization}, and so not serve the "
                "trainer's weights: take --quantization out, or publish quantised weights"
            )
        if settings.requantises_fp8 and any(entry.dtype == "F8_E4M3" for entry in self.table.tensors.values()):
            raise EngineError("vLLM would quantise fp8 weights again: take VLLM_USE_DEEP_GEMM_E8M0 out of its command")
        sizes = Counter[str]()
        for entry in self.table.tensors.values():
            # Scales are kept as they are, so in a quantised version the embedding stands for the rest.
            if entry.dtype in CASTABLE and (not is_quantized or "embed" in entry.name):
                sizes[CASTABLE[entry.dtype]] += entry.size
        held_as = settings.adapter_dtype if self.is_adapter and settings.adapter_dtype else settings.dtype
        # A model may keep a few tensors in another dtype, which only the workers can tell.
        for dtype, _ in sizes.most_common(None if self.is_adapter else 1):
            if not is_exact(dtype, held_as):
                cure = "" if self.is_adapter else f"give vLLM --dtype {dtype}, or "
                raise EngineError(
                    f"vLLM would round version {self.version} from {dtype} to {held_as}: "
                    f"{cure}publish with dtype={held_as!r}"
                )

    def check_base(self, base: Table, base_name: str) -> None:
        """Raises if the adapter does not fit its base: vLLM would pad small tensors, and skip absent layers."""
        matches = [match for match in map(_ADAPTER_TENSOR.fullmatch, self.table.names()) if match]
        layers = [(match, base.tensor(f"{match[1]}.weight")) for match in matches if f"{match[1]}.weight" != HEAD]
        if not any(layer for _, layer in layers):
            return  # the base is saved under other names than it has in memory, which only vLLM can match
        for match, layer in layers:
            own = self.table.tensor(match[0])
            assert own is not None
            width = own.shape[-1:] if match[2] == "A" else own.shape[:1]
            if layer is None or (layer.dtype in CASTABLE and not set(width) <= set(layer.shape)):
                found = "it has no such layer" if layer is None else f"its layer is {layer.describe()}"
                raise EngineError(
                    f"the adapter does not fit {base_name}: {match[0]!r} is {own.describe()}, and {found}"
                )

    def check_successor(self, later: "VllmVersion", lease: Lease) -> None:
        """Raises if a vLLM that started with this version cannot take `later`, which is that of the lease."""
        if later.is_adapter != self.is_adapter:
            difference: str | None = f"it is {'an adapter' if later.is_adapter else 'a whole model'}"
        elif self.is_adapter and later.config.get(_BASE) != self.config.get(_BASE):
            difference = f"{_BASE!r} in {ADAPTER_CONFIG} has changed"
        else:
            difference = describe_misfit(self.table, later.table) or self._files.find_change(lease)
        later._restart_for(difference)

    def check_tensors(self, later: "VllmVersion") -> None:
        """Like `check_successor`, but for the names, shapes and dtypes alone."""
        later._restart_for(describe_misfit(self.table, later.table))

    def names_in(self, later: "VllmVersion") -> dict[str, str]:
        """Maps each of this version's tensor names to the name under which `later` stores that tensor.

        vLLM is always given the names that it started with: it may have tied or untied layers because of them.
        """
        found = {}
        for name in self.table.names():
            candidates = (later.table.tensor(each) for each in [name, *self.table.names_of(name)])
            found[name] = next(filter(None, candidates)).name
        return found

    def _restart_for(self, difference: str | None) -> None:
        if difference:
            raise RestartNeeded(f"version {self.version} differs from what vLLM started with: {difference}")

    def _check_expert_layout(self) -> None:
        """Raises for Qwen3-VL-MoE's experts as Transformers 5 holds them. vLLM always transposes them."""
        text = self.config.get("text_config")
        if self.config.get("model_type") != "qwen3_vl_moe" or not isinstance(text, dict):
            return
        hidden = text.get("hidden_size")
        for name, entry in self.table.tensors.items():
            axis = 1 if name.endswith("experts.gate_up_proj") else 2 if name.endswith("experts.down_proj") else None
            if axis is not None and len(entry.shape) == 3 and entry.shape[axis] != hidden:
                raise EngineError(
                    f"vLLM would misread {name!r}, since it expects Qwen3-VL-MoE's experts transposed: publish a "
                    "state dict in which each experts.gate_up_proj and experts.down_proj is tensor.mT"
                )

    def _check_head(self, lease: Lease) -> None:
        """Raises if the config ties the head to the embedding, but no other tensor has the head's contents."""
        head = self.table.tensor(HEAD)
        if self.config.get("tie_word_embeddings") is not True or head is None or self.table.names_of(HEAD) != [HEAD]:
            return
        if sum(lease.checksums[entry] == lease.checksums[head] for entry in self.table.tensors.values()) == 1:
            raise EngineError(
                f"the config of version {self.version} ties {HEAD!r} to the embedding, but they differ: "
                "set tie_word_embeddings to false"
            )
