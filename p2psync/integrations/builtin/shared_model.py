"""The model that requests and updates take turns with."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from p2psync.errors import EngineError, MissingExtraError, NotReadyError, UsageError
from p2psync.integrations.builtin.live_model import LiveModel
from p2psync.integrations.builtin.model_builder import ModelBuilder
from p2psync.integrations.builtin.model_lock import ModelLock
from p2psync.integrations.serving.engine import ServeContext
from p2psync.protocol.records import Position
from p2psync.tensors.scatter import BadCopyError

_LOADING = "the server holds no version just now: it is loading one"


class SharedModel:
    """Owns the built-in server's model. Requests borrow it, and `BuiltInEngine` updates it between two of them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._builder = ModelBuilder(device)
        self._turns = ModelLock()
        self._replica: LiveModel | None = None
        self._is_closed = False
        self._position: Position | None = None  # None while it answers nobody

    def version(self) -> int:
        """Does not wait for a turn."""
        if (position := self._position) is None:
            raise NotReadyError(_LOADING)
        return position.version

    @contextmanager
    def borrow(self) -> Iterator[LiveModel]:
        """Its weights stay as they are until the block ends."""
        with self._turns.take():
            self.check_open()
            if self._replica is None:
                raise NotReadyError(_LOADING)
            yield self._replica

    def check_open(self) -> None:
        """For long requests to call as they go."""
        if self._is_closed:
            raise NotReadyError("the server is stopping")

    def update(self, context: ServeContext, in_full: bool) -> Position:
        """Goes to the node's version. If this raises, it holds no model until an update has ended well."""
        with self._turns.take(is_urgent=True):
            replica = self._replica
            self._replica = None  # it is put back only once it is known to be whole
            try:
                if replica is None or in_full or not replica.advance(context.session):
                    if replica is not None:
                        del replica  # two may not fit
                        gc.collect()
                    replica = self._builder.build(context)
                self._replica = replica
            except BadCopyError as error:
                context.session.report_damage()
                raise NotReadyError(str(error)) from error
            except (UsageError, MissingExtraError) as error:  # these would end `serve`, and another version may do
                raise EngineError(str(error)) from error
            except RuntimeError as error:  # from torch, as when memory runs out
                raise EngineError(f"the weights cannot be written to {self._device}: {error}") from error
            finally:
                self._position = None if self._replica is None else self._replica.position
            return replica.position

    def close(self) -> None:
        """Waits for the request in progress to notice: Python aborts if it exits while a thread is inside torch."""
        self._is_closed = True
        with self._turns.take(is_urgent=True):
            had_model = self._replica is not None
            self._replica = None
            self._position = None
        if had_model:
            gc.collect()  # a model refers to itself, and the next engine needs its memory
