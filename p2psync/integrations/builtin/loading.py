"""Building a model of Transformers from a version. No code comes from the version, or from a hub."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import torch
import transformers

from p2psync.client.checkpoints import locate
from p2psync.errors import EngineError, Error
from p2psync.integrations.serving.adapter_base import check_initialisation, name_of_base
from p2psync.system.extras import require
from p2psync.tensors import views
from p2psync.tensors.casting.scales import is_scale
from p2psync.tensors.huggingface import conversions
from p2psync.tensors.huggingface.adapters import adapter_names
from p2psync.tensors.huggingface.config_json import QUANTISATION
from p2psync.tensors.quantising.dequantising import dequantised
from p2psync.tensors.quantising.formats import QuantisedLayer
from p2psync.tensors.rearranging.cutting import view_for
from p2psync.tensors.rearranging.name_map import Shape
from p2psync.tensors.sharding.regions import whole_region

Tensors = dict[str, torch.Tensor]

_LOCAL = {"local_files_only": True, "trust_remote_code": False}
_QUANTISED_CURE = "publish plain weights, with quantize if you like, or serve it with vLLM"
_PLAIN_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Turns any error in the block into a short `EngineError`. Transformers' and PEFT's come with pages of advice."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise EngineError(f"{what}: {cause}") from error


def load_whole(folder: Path, state: Tensors, layers: Collection[QuantisedLayer]) -> Any:
    """Returns the model, with the version's quantised `layers` as plain weights.

    `folder` has the side files. The model takes over the memory of `state` where it can.
    """
    if not (folder / "config.json").exists():
        raise EngineError(
            "the version has no config.json: publish a model of Transformers or its folder, or pass files="
        )
    config = _read_config(folder, is_dequantised=bool(layers))
    parts = {entry.name for layer in layers for entry in layer.entries}
    sizes = Counter[torch.dtype]()
    for name, tensor in state.items():
        if name in parts:
            continue
        if (tensor.is_floating_point() and tensor.dtype not in _PLAIN_FLOATS) or (layers and is_scale(name)):
            raise EngineError(f"{name!r} is quantised in a way that the built-in server cannot read: {_QUANTISED_CURE}")
        sizes[tensor.dtype] += tensor.numel() * tensor.is_floating_point()
    dtype = max(sizes, key=sizes.__getitem__, default=torch.float32)
    for layer in layers:
        _dequantise(state, layer, dtype)
    model = _load(None, config, state_dict=dict(state), dtype=dtype)
    _keep_dtypes(model, state)
    _read_generation_config(model, folder)
    return model


def _dequantise(state: Tensors, layer: QuantisedLayer, dtype: torch.dtype) -> None:
    """Replaces a layer's tensors with the weights that they stand for."""
    parts = {entry: state.pop(entry.name) for entry in layer.entries}
    content = dequantised(layer, lambda entry: views.bytes_of(parts[entry]), views.code_of(dtype))
    state[layer.name] = torch.from_numpy(content).view(dtype).view(layer.shape)


def load_adapted(folder: Path, state: Tensors, base: str | None) -> tuple[Any, Path]:
    """Returns the adapter on its base, and the base's folder."""
    require("serve", "peft")
    import peft

    with explained("PEFT cannot read the adapter_config.json"):
        config = peft.PeftConfig.from_pretrained(str(folder))
    check_initialisation(config.to_dict())
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise EngineError("the adapter adds to the prompt or depends on it, which the built-in server cannot do")
    if getattr(config, "megatron_config", None):  # PEFT would import any module that the config names
        raise EngineError("the adapter is for Megatron's layers")
    name = name_of_base(config.to_dict(), base)
    try:
        base_folder = locate(name)
    except Error as error:
        raise EngineError(f"the adapter's base is not to be had, so give it with --base: {error}") from error
    model = _load(base_folder, _read_config(base_folder), dtype="auto", **_LOCAL)
    _read_generation_config(model, folder)
    with explained(f"the adapter does not fit the base {name}"):
        config.inference_mode = True
        config.base_model_name_or_path = None
        model = peft.get_peft_model(model, config).eval()
    own = model.state_dict(keep_vars=True)
    live = {stored: own[name] for name, stored in adapter_names(model, _shapes_of(own), state).items()}
    for key in sorted(live.keys() | state.keys()):
        if key not in live or key not in state or live[key].shape != state[key].shape:
            shapes = [list(each[key].shape) if key in each else "absent" for each in (state, live)]
            raise EngineError(f"the adapter does not fit the base {name}: {key!r} is {shapes[0]}, not {shapes[1]}")
        live[key].data = state[key]
    return model, base_folder


def cast_between_layers(model: Any) -> None:
    """Casts each layer's input to its weight's dtype, for mixes that the architecture lacks, like fp32 norms."""

    def cast(layer: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        is_float = bool(inputs) and isinstance(inputs[0], torch.Tensor) and inputs[0].is_floating_point()
        return (inputs[0].to(layer.weight.dtype), *inputs[1:]) if is_float else inputs

    for layer in model.modules():
        if "weight" in dict(layer.named_parameters(recurse=False)):
            layer.register_forward_pre_hook(cast)


def _read_config(folder: Path, is_dequantised: bool = False) -> Any:
    with explained("Transformers cannot read the config, and never runs a model's own code here"):
        config = transformers.AutoConfig.from_pretrained(folder, **_LOCAL)
    for each in (config, config.get_text_config()):
        if vars(each).pop(QUANTISATION, None) and not is_dequantised:
            raise EngineError(
                f"the model is quantised in a way that the built-in server cannot read: {_QUANTISED_CURE}"
            )
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if _class_for(config) is None or config.is_encoder_decoder or is_encoder:
        raise EngineError(f"a model of type {config.model_type!r} is not a causal language model")
    # Either can name code on a hub.
    config._attn_implementation = None
    config._experts_implementation = None
    return config


def _class_for(config: Any) -> Any:
    """Returns the class that generates text for a config, or None. A multimodal model is given no images."""
    mappings = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    kinds = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    named = [kind for kind in kinds if kind.__name__ in (config.architectures or [])]
    return next(iter(named or kinds[::-1]), None)


def _load(folder: Path | None, config: Any, **options: Any) -> Any:
    kind = _class_for(config)
    if kind.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    with explained(f"Transformers cannot load the version as a {kind.__name__}"):
        model, report = kind.from_pretrained(
            folder, config=config, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    faults = {
        "is missing": report["missing_keys"],
        "is not expected": report["unexpected_keys"],
        "has another shape than the config says": [name for name, *_ in report["mismatched_keys"]],
    }
    for fault, names in faults.items():
        if names:
            raise EngineError(f"{min(names)!r} {fault}, so the weights are not those of a {kind.__name__}")
    return model.eval()


def _keep_dtypes(model: Any, state: Tensors) -> None:
    """Puts back the version's own values where Transformers has cast them: most to one dtype, and some to fp32."""
    live = model.state_dict(keep_vars=True)
    if len({tensor.dtype for tensor in [*live.values(), *state.values()] if tensor.is_floating_point()}) == 1:
        return
    names = conversions.on_loading(model, _shapes_of(state), _shapes_of(live)).names
    for name, stored in names.renames.items():
        if live[name].dtype != state[stored].dtype:
            live[name].data = state[stored]
    for name, pieces in names.pieces.items():
        dtype = reduce(torch.promote_types, {state[piece.stored].dtype for piece in pieces})
        if live[name].dtype != dtype:
            exact = torch.empty(live[name].shape, dtype=dtype)
            held = whole_region(tuple(exact.shape), exact.itemsize)
            for _, stored, boxes in pieces:
                part = state[stored][tuple(slice(run.start, run.stop, run.step) for run in boxes.stored)]
                view_for(boxes, names.stored_shapes[stored], held, exact.stride()).of(exact).copy_(part)
            live[name].data = exact


def _shapes_of(tensors: Tensors) -> dict[str, Shape]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _read_generation_config(model: Any, folder: Path) -> None:
    if (folder / "generation_config.json").exists():
        with explained("Transformers cannot read the generation_config.json"):
            stated = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
        if stated is not None:
            model.generation_config.eos_token_id = stated
