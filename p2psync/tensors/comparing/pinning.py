"""Registering the host's copy of the weights with CUDA, so that a GPU copies from it with no staging.

This calls the driver, and not `torch.cuda.cudart()`. A call that fails in the runtime leaves an error pending, which
torch has no way to clear and would blame on the trainer's next kernel. The driver only returns a code.
"""

import ctypes
import logging
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from p2psync.codec.dtypes import ByteArray
from p2psync.codec.rows import address_of

logger = logging.getLogger("p2psync")

_SUCCESS = 0
_PORTABLE = 0x01  # CU_MEMHOSTREGISTER_PORTABLE: for every GPU of this process
_READ_ONLY = 0x08  # CU_MEMHOSTREGISTER_READ_ONLY: as the mapping is

_outcomes: weakref.WeakKeyDictionary[object, bool] = weakref.WeakKeyDictionary()
_never_unmapped: list[ByteArray] = []  # CUDA would take whatever came to lie at their addresses for the old pages


def pin(owner: object, memory: ByteArray, target: torch.device) -> bool:
    """Returns whether `memory`, a whole mapping, is pinned. It tries once, and it stays so while `owner` lives."""
    if owner not in _outcomes:
        with driver_for(target) as driver:
            _outcomes[owner] = driver is not None and _register(driver, owner, memory)
    return _outcomes[owner]


@contextmanager
def driver_for(target: torch.device) -> Iterator[ctypes.CDLL | None]:
    """Gives NVIDIA's driver if that runs `target`, whose context is then current on this thread."""
    if target.type != "cuda" or torch.version.hip:
        yield None
        return
    with torch.cuda.device(target):
        torch.cuda.current_stream().synchronize()  # a thread has no context until it has used one
        yield _load_driver()


@cache
def _load_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def _register(driver: ctypes.CDLL, owner: object, memory: ByteArray) -> bool:
    address = ctypes.c_void_p(address_of(memory))
    size = ctypes.c_size_t(len(memory))
    context = ctypes.c_void_p()
    code = driver.cuCtxGetCurrent(ctypes.byref(context))
    if code == _SUCCESS:
        code = driver.cuMemHostRegister_v2(address, size, ctypes.c_uint(_PORTABLE | _READ_ONLY))
    if code != _SUCCESS:
        logger.info("CUDA did not pin the old weights (error %d), so they go to the GPU through a buffer", code)
        return False
    finalizer = weakref.finalize(owner, _unregister, driver, context, memory, os.getpid())
    finalizer.atexit = False
    return True


def _unregister(driver: ctypes.CDLL, context: ctypes.c_void_p, memory: ByteArray, pid: int) -> None:
    """Runs on whichever thread drops the owner. The memory is unmapped only after it returns."""
    if os.getpid() != pid:  # a forked child must not call CUDA
        return
    code = driver.cuCtxPushCurrent_v2(context)
    if code == _SUCCESS:
        code = driver.cuMemHostUnregister(ctypes.c_void_p(address_of(memory)))
        driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
    if code != _SUCCESS:
        _never_unmapped.append(memory)
