"""Building a model of Transformers from a version. No code comes from the version, or from a hub."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from p2psync.client.checkpoints import locate
from p2psync.errors import EngineError, Error
from p2psync.integrations.extras import require
from p2psync.integrations.serving.adapter_base import check_initialisation, name_of_base

Tensors = dict[str, torch.Tensor]

_LOCAL = {"local_files_only": True, "trust_remote_code": False}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json", "spiece.model")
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


def load_whole(folder: Path, state: Tensors) -> tuple[Any, list[str]]:
    """Returns the model, and the names of the tensors that it may hold rounded.

    `folder` has the side files. The model takes over the memory of `state` where it can.
    """
    if not (folder / "config.json").exists():
        raise EngineError(
            "the version has no config.json: publish a model of Transformers or its folder, or pass files="
        )
    config = _read_config(folder)
    sizes = Counter[torch.dtype]()
    for name, tensor in state.items():
        if tensor.is_floating_point() and tensor.dtype not in _PLAIN_FLOATS:
            raise EngineError(f"the version is quantised ({name!r} is {tensor.dtype}), and Transformers would alter it")
        sizes[tensor.dtype] += tensor.numel() * tensor.is_floating_point()
    dtype = max(sizes, key=sizes.__getitem__, default=torch.float32)
    model = _load(None, config, state_dict=dict(state), dtype=dtype)
    live = model.state_dict(keep_vars=True)
    _keep_dtypes(live, state)
    _read_generation_config(model, folder)
    return model, _find_rounded(live, state, dtype)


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
    live = adapter_tensors(model, set(state))
    for key in sorted(live.keys() | state.keys()):
        if key not in live or key not in state or live[key].shape != state[key].shape:
            shapes = [list(each[key].shape) if key in each else "absent" for each in (state, live)]
            raise EngineError(f"the adapter does not fit the base {name}: {key!r} is {shapes[0]}, not {shapes[1]}")
        live[key].data = state[key]
    return model, base_folder


def adapter_tensors(model: Any, published: set[str]) -> Tensors:
    """Returns the model's own tensors, under their names in an adapter's file. That may hold embeddings too."""
    import peft

    def saved(with_embeddings: bool) -> Tensors:
        own = model.state_dict(keep_vars=True)
        by_address = {tensor.data_ptr(): tensor for tensor in own.values()}
        named = peft.get_peft_model_state_dict(model, own, save_embedding_layers=with_embeddings)
        if copied := [name for name, tensor in named.items() if tensor.data_ptr() not in by_address]:
            raise EngineError(f"PEFT converts {copied[0]!r} on saving, so the built-in server cannot write to it")
        return {name: by_address[tensor.data_ptr()] for name, tensor in named.items()}

    live = saved(False)
    if published <= live.keys():
        return live
    return live | {name: tensor for name, tensor in saved(True).items() if name in published}


def load_tokenizer(*folders: Path) -> Any:
    """Loads the tokenizer of the first folder that has one. From a config alone, Transformers would make one up."""
    for folder in folders:
        if any((folder / name).exists() for name in _TOKENIZER_FILES):
            with explained("Transformers cannot load the tokenizer"):
                return transformers.AutoTokenizer.from_pretrained(folder, **_LOCAL)
    return None


def cast_between_layers(model: Any) -> None:
    """Casts each layer's input to its weight's dtype, for mixes that the architecture lacks, like fp32 norms."""

    def cast(layer: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        is_float = bool(inputs) and isinstance(inputs[0], torch.Tensor) and inputs[0].is_floating_point()
        return (inputs[0].to(layer.weight.dtype), *inputs[1:]) if is_float else inputs

    for layer in model.modules():
        if "weight" in dict(layer.named_parameters(recurse=False)):
            layer.register_forward_pre_hook(cast)


def _read_config(folder: Path) -> Any:
    with explained("Transformers cannot read the config, and never runs a model's own code here"):
        config = transformers.AutoConfig.from_pretrained(folder, **_LOCAL)
    if any(getattr(each, "quantization_config", None) for each in (config, config.get_text_config())):
        raise EngineError("the model is quantised, and Transformers would alter its weights")
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder or is_encoder:
        raise EngineError(f"a model of type {config.model_type!r} is not a causal language model")
    # Either can name code on a hub.
    config._attn_implementation = None
    config._experts_implementation = None
    return config


def _load(folder: Path | None, config: Any, **options: Any) -> Any:
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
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


def _keep_dtypes(live: Tensors, state: Tensors) -> None:
    """Puts back the version's own tensors where Transformers has cast them: most to one dtype, and some to fp32."""
    for name in live.keys() & state.keys():
        if live[name].dtype != state[name].dtype and live[name].shape == state[name].shape:
            live[name].data = state[name]


def _find_rounded(live: Tensors, state: Tensors, dtype: torch.dtype) -> list[str]:
    """Returns the tensors that Transformers may have rounded to `dtype`. It renamed them, so none can be put back."""
    renamed = [name for name in state.keys() - live.keys() if state[name].is_floating_point()]
    wider = [name for name in renamed if torch.promote_types(state[name].dtype, dtype) != dtype]
    kept = {live[name].data_ptr() for name in live.keys() & state.keys()}
    before = _count_floats(state[name] for name in wider)
    after = _count_floats(live[name] for name in live.keys() - state.keys() if live[name].data_ptr() not in kept)
    is_converted = bool(after)  # or else it only ignores them
    return wider if is_converted and any(after[each] != before[each] for each in before) else []


def _count_floats(tensors: Iterable[torch.Tensor]) -> Counter[torch.dtype]:
    """Counts the values in each dtype, which renaming, stacking and splitting do not change. Ties count once."""
    counts = Counter[torch.dtype]()
    for tensor in {each.data_ptr(): each for each in tensors}.values():
        if tensor.is_floating_point():
            counts[tensor.dtype] += tensor.numel()
    return counts


def _read_generation_config(model: Any, folder: Path) -> None:
    if (folder / "generation_config.json").exists():
        with explained("Transformers cannot read the generation_config.json"):
            stated = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
        if stated is not None:
            model.generation_config.eos_token_id = stated
