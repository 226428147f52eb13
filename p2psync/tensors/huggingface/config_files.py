"""Making the side files that a live model brings along, without which a follower's checkpoint could not be loaded."""

import copy
import tempfile
from pathlib import Path
from typing import Any

from p2psync.checkpoint.side_files import side_files
from p2psync.tensors.huggingface.architecture import is_pretrained_model
from p2psync.tensors.huggingface.config_json import CONFIG
from p2psync.tensors.wrappers import unwrapped


def has_config(model: object) -> bool:
    """Whether it has a config of Transformers' kind."""
    return callable(getattr(getattr(model, "config", None), "to_json_string", None))


def config_files(model: object) -> dict[str, bytes]:
    """Returns what `save_pretrained` would write beside the weights.

    The model is left as it is. A Module that only holds a config sends it unaltered, and any other sends nothing.
    """
    inner: Any = unwrapped(model)
    if not has_config(inner):
        return {}
    config = copy.deepcopy(inner.config)
    if not is_pretrained_model(inner):
        return {CONFIG: config.to_json_string().encode()} | _generation_files(inner)
    # Engines pick their code by `architectures`, which a model made from a config lacks until it is saved.
    config.architectures = [type(inner).__name__.removeprefix("FSDP")]
    if any(parameter.is_floating_point() for parameter in inner.parameters()):
        config.dtype = str(inner.dtype).removeprefix("torch.")
    vars(config).pop("transformers_weights", None)  # the file that it was loaded from
    has_own_code = inner._auto_class is not None or config._auto_class is not None
    files = _with_own_code(inner, config) if has_own_code else {CONFIG: config.to_json_string().encode()}
    if inner.can_generate():
        files |= _generation_files(inner)
    return files


def _generation_files(model: object) -> dict[str, bytes]:
    """Returns generation_config.json, which is often the only place that names a chat model's end-of-turn token."""
    config = copy.copy(getattr(model, "generation_config", None))
    if config is None or not hasattr(config, "to_json_string"):
        return {}
    config.compile_config = None  # of this process, and it cannot be loaded again
    return {"generation_config.json": config.to_json_string().encode()}


def _with_own_code(model: Any, config: Any) -> dict[str, bytes]:
    """Returns the config and the modules that its `auto_map` names, by the rules for a saved folder."""
    from transformers.dynamic_module_utils import custom_object_save

    with tempfile.TemporaryDirectory() as folder:
        for custom in (model, config):
            if custom._auto_class is not None:
                custom_object_save(custom, folder, config=config)
        config.to_json_file(Path(folder, CONFIG))
        return side_files(Path(folder))
