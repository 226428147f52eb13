"""The files that make a Transformers model's weights a checkpoint that others can load."""

import copy
import glob
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from p2psync.client.live.wrappers import without_markers
from p2psync.client.publisher import Publisher
from p2psync.store.folder import side_files


def write_side_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """For Transformers, which reads a config or a tokenizer only from disk."""
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    """Takes a processor too, and None."""
    if tokenizer is None:
        return {}
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return side_files(Path(folder))


def model_files(model: Any, **settings: object) -> dict[str, bytes]:
    """Its configs as `save_pretrained` would write them, but with `settings`. A plain Module has none."""
    if not hasattr(getattr(model, "config", None), "to_json_string"):
        return {}
    config = copy.deepcopy(model.config)
    # Engines pick their code by `architectures`, which a model made from a config lacks until it is saved.
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = next(parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
    config.update(settings)
    configs = {"config.json": config, "generation_config.json": getattr(model, "generation_config", None)}
    return {name: each.to_json_string().encode() for name, each in configs.items() if each is not None}


def tied_head(model: Any) -> str | None:
    """The name of the output layer's weight, if the config says to load it from the embeddings, and that is right."""
    if not getattr(getattr(model, "config", None), "tie_word_embeddings", False):
        return None
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    # A layer that PEFT has wrapped has no weight of its own, and no longer computes with just the shared one.
    weights = [None if layer is None else layer._parameters.get("weight") for layer in (head, embeddings)]
    if weights[0] is None or weights[0] is not weights[1]:
        return None
    return next(f"{name}.weight" for name, module in model.named_modules() if module is head)


@contextmanager
def sending(publisher: Publisher, files: Mapping[str, bytes]) -> Iterator[None]:
    """Adds side files to what is published meanwhile. Those that the user gave the publisher win."""
    own, publisher.files = publisher.files, {**files, **publisher.files}
    try:
        yield
    finally:
        publisher.files = own


@contextmanager
def keeping_dtype(publisher: Publisher, names: Iterable[str]) -> Iterator[None]:
    """For buffers. The publisher leaves a Module's uncast, but among pairs it cannot tell them from parameters."""
    own = publisher.keep_dtype
    publisher.keep_dtype = [*own, *(glob.escape(without_markers(name)) for name in names)]
    try:
        yield
    finally:
        publisher.keep_dtype = own
