"""What a Transformers model needs beside its weights, for others to load it: its configs and its tied head."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from p2psync.client.publisher import Publisher
from p2psync.tensors.huggingface.config_json import CONFIG, parse_config

_TIES = "tie_word_embeddings"


def tied_head(model: Any) -> str | None:
    """Returns the name of the output layer's weight, if both the config and the model tie it to the embeddings."""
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
def with_side_files(publisher: Publisher, files: Mapping[str, bytes], *, has_own_head: bool = False) -> Iterator[None]:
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
    """Returns the config with its ties turned off, or the same bytes if it has none.

    Engines build the text part of a multimodal model from `text_config`, so that is untied too.
    """
    config = parse_config(content)
    untied = config | {_TIES: False}
    text = config.get("text_config")
    if isinstance(text, dict) and text.get(_TIES):
        untied["text_config"] = text | {_TIES: False}
    if not config or untied == config:
        return content
    return f"{json.dumps(untied, indent=2)}\n".encode()
