"""The files that make a Transformers model's weights a checkpoint that others can load."""

import glob
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from p2psync.client.live.wrappers import without_markers
from p2psync.client.publisher import Publisher


def write_side_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """For Transformers, which reads a config or a tokenizer only from disk."""
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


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
