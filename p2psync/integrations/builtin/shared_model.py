"""The built-in server's model, as requests and updates share it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from p2psync.errors import EngineError, MissingExtraError, NotReadyError, UsageError
from p2psync.integrations.builtin.live_model import LiveModel
from p2psync.integrations.builtin.model_builder import ModelBuilder
from p2psync.integrations.builtin.model_lock import ModelLock
from p2psync.integrations.serving.engine import ServeContext
from p2psync.protocol.records import Position
from p2psync.tensors.errors import BadCopyError

_LOADING = "the server holds no version just now: it is loading one"


class ServedModel(NamedTuple):
    """What may be known of the model without borrowing it."""

    position: Position
    context: int


class SharedModel:
    """Owns the current `LiveModel`. Requests borrow it, and `BuiltInEngine` updates it between two batches."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._builder = ModelBuilder(device)
        self._lock = ModelLock()
        self._model: LiveModel | None = None
        self._is_closed = False
        self._served: ServedModel | None = None  # None while it answers nobody
        self.tokenizer: Any = None  # of the last model that it has held

    def served(self) -> ServedModel:
        """Returns what is served, without waiting for the lock. Raises `NotReadyError` if nothing is."""
        if (served := self._served) is None:
            raise NotReadyError(_LOADING)
        return served

    @contextmanager
    def borrow(self) -> Iterator[LiveModel]:
        """Waits for the lock, and gives the model. Its weights stay as they are until the block ends."""
        with self._lock.take():
            self.check_open()
            if self._model is None:
                raise NotReadyError(_LOADING)
            yield self._model

    def check_open(self) -> None:
        """Raises if the server is stopping. Long requests call it after each token."""
        if self._is_closed:
            raise NotReadyError("the server is stopping")

    def update(self, context: ServeContext, in_full: bool) -> Position:
        """Goes to the node's version. If this raises, it holds no model until an update has ended well."""
        with self._lock.take(is_urgent=True):
            model = self._model
            self._model = None  # it is put back only once it is known to be whole
            try:
                if model is None or in_full or not model.advance(context.session):
                    if model is not None:
                        del model  # two may not fit
                        gc.collect()
                    model = self._builder.build(context)
                self._model = model
                self.tokenizer = model.sampler.tokenizer
            except BadCopyError as error:
                context.session.report_damage()
                raise NotReadyError(str(error)) from error
            except (UsageError, MissingExtraError) as error:  # these would end `serve`, and another version may do
                raise EngineError(str(error)) from error
            except RuntimeError as error:  # from torch, as when memory runs out
                raise EngineError(f"the weights cannot be written to {self._device}: {error}") from error
            finally:
                held = self._model
                self._served = None if held is None else ServedModel(held.position, held.sampler.context)
            return model.position

    def close(self) -> None:
        """Drops the model, after the request in progress has stopped: Python aborts if it exits inside torch."""
        self._is_closed = True
        with self._lock.take(is_urgent=True):
            had_model = self._model is not None
            self._model = None
            self._served = None
        if had_model:
            gc.collect()  # a model refers to itself, and the next engine needs its memory
