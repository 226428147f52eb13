"""The files that make a Transformers model's weights a checkpoint that others can load."""

import glob
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from p2psync.client.publisher import Publisher
from p2psync.tensors.casting.architecture import parse_config
from p2psync.tensors.casting.cast_plan import CONFIG
from p2psync.tensors.wrappers import without_markers

_TIES = "tie_word_embeddings"


def write_side_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """For Transformers, which reads a config or a tokenizer only from disk."""
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def tied_head(model: Any) -> str | None:
    """The name of the output layer's weight, if the config says to load it from the embeddings, and that is right."""
    if not getattr(getattr(model, "config", None), _TIES, False):
        return None
    head = model.get_output_embeddings()
    embeddings = model.get_input_embeddings()
    # A layer that PEFT has wrapped has no weight of its own, and no longer computes with just the shared one.
    weights = [None if layer is None else layer._parameters.get("weight") for layer in (head, embeddings)]
    if weights[0] is None or weights[0] is not weights[1]:
        return None
    return next(f"{name}.weight" for name, module in model.named_modules() if module is head)


@contextmanager
def sending(publisher: Publisher, files: Mapping[str, bytes], *, has_own_head: bool = False) -> Iterator[None]:
    """Adds side files to what is published meanwhile. Those that the user gave the publisher win.

    With `has_own_head` the config is made to say so, even the user's: engines would otherwise ignore the head.
    """
    own = publisher.files
    publisher.files = {**files, **own}
    if has_own_head and CONFIG in publisher.files:
        publisher.files[CONFIG] = _untied(publisher.files[CONFIG])
    try:
        yield
    finally:
        publisher.files = own


def _untied(content: bytes) -> bytes:
    """Unchanged if it ties nothing already. Engines build the text part of a multimodal model from `text_config`."""
    config = parse_config(content)
    untied = config | {_TIES: False}
    if isinstance(text := config.get("text_config"), dict) and text.get(_TIES):
        untied["text_config"] = text | {_TIES: False}
    return content if not config or untied == config else f"{json.dumps(untied, indent=2)}\n".encode()


@contextmanager
def keeping_dtype(publisher: Publisher, names: Iterable[str]) -> Iterator[None]:
    """For buffers. The publisher leaves a Module's uncast, but among pairs it cannot tell them from parameters."""
    own = publisher.keep_dtype
    publisher.keep_dtype = [*own, *(glob.escape(without_markers(name)) for name in names)]
    try:
        yield
    finally:
        publisher.keep_dtype = own
