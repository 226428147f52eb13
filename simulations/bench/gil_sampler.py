"""Samples whether a thread holds the GIL.

A timer interrupts the thread, and a native signal handler asks `PyGILState_Check`. A handler in Python would not do,
since it only ever runs with the GIL held. numba compiles this one, so no C compiler is needed.
"""

import ctypes
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numba
import numpy as np

from p2psync.codec.jit import intrinsic

_INTERVAL_SECONDS = 0.000_97  # more often would slow the Python code, and so raise its share

_libc = ctypes.CDLL(None)
_libc.signal.argtypes = [ctypes.c_int, ctypes.c_void_p]
_libc.signal.restype = ctypes.c_void_p
# Declared as plain C functions: numba would take the GIL to call one from `ctypes.pythonapi`.
_holds_gil = ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))
_current_thread = ctypes.CFUNCTYPE(ctypes.c_uint64)(("pthread_self", _libc))


@intrinsic
def _pointer_at(context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.CPointer(numba.int64)(address), emit


class GilSampler:
    """Counts how often the main thread is found with the GIL, and without it. `gil` makes one for each row.

    It owns the counters and the handler. Only the main thread is sampled, so the work must run there.
    """

    def __init__(self) -> None:
        self._counts = np.zeros(2, np.int64)  # without the GIL, and with it
        address = self._counts.ctypes.data
        main_thread = np.uint64(threading.main_thread().ident or 0)

        def count(signal_number: int) -> None:
            if _current_thread() == main_thread:
                _pointer_at(address)[_holds_gil()] += 1

        self._handler = numba.cfunc("void(intc)")(count)

    @property
    def samples(self) -> int:
        return int(self._counts.sum())

    @property
    def share_held(self) -> float:
        return int(self._counts[1]) / self.samples

    @contextmanager
    def sampling(self) -> Iterator[None]:
        previous = _libc.signal(signal.SIGALRM, self._handler.address)
        signal.setitimer(signal.ITIMER_REAL, _INTERVAL_SECONDS, _INTERVAL_SECONDS)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            _libc.signal(signal.SIGALRM, signal.SIG_IGN)  # drops a pending signal, which would end the process
            _libc.signal(signal.SIGALRM, previous)
