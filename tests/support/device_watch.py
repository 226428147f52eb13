"""Counting on a CPU what the device path would cost on a GPU: its waits, its operations and its scratch memory."""

import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from p2psync.tensors import device

# The host needs a value from the device to finish each of these, such as the length of the result.
_WAITING_OPERATIONS = {
    "_local_scalar_dense",
    "_unique2",
    "allclose",
    "bincount",
    "equal",
    "is_nonzero",
    "lift_fresh",  # `torch.tensor`, or indexing with a list, which is a blocking copy to the device
    "masked_select",
    "nonzero",
    "unique_consecutive",
    "unique_dim",
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # these call `nonzero` for a mask
_REDUCTIONS = {"sum", "cumsum", "count_nonzero"}  # on CUDA, these first copy all their input to the result's dtype
_READING_METHODS = {"cpu", "numpy", "tolist"}  # these dispatch nothing on a CPU

# The functions of `p2psync.tensors.device`: those that wait, and those that return a tensor on the host.
_WAITING_FUNCTIONS = ("to_host", "to_device", "wait_for")
_HOST_FUNCTIONS = ("from_numpy", "host_buffer")

_host_storages = weakref.WeakSet()  # of all watches, since a buffer may outlive the one that saw it made


class DeviceWatch(TorchDispatchMode):
    """Watches this thread's torch operations within a `with` block, as if every tensor were on a GPU.

    Only the tensors that `device.from_numpy` and `device.host_buffer` make under a watch count as the host's.

    - `waits` names each operation that would make the host wait for the device.
    - `launches` counts the operations that are not mere views.
    - `peak_bytes` is the most device memory that was allocated in the block and alive at once.
    - `allocations` counts the operations that allocate. The one numbered `failing_allocation`, from 0, runs out.
    """

    def __init__(self, failing_allocation=None):
        super().__init__()
        self.waits = []
        self.launches = 0
        self.allocations = 0
        self.peak_bytes = 0
        self.live_bytes = 0
        self._failing_allocation = failing_allocation
        self._inside = None  # the function of `device` that is running, which counts as a whole
        self._patches = pytest.MonkeyPatch()
        self._methods = _MethodWatch(self)

    def __enter__(self):
        for name in (*_WAITING_FUNCTIONS, *_HOST_FUNCTIONS):
            self._patches.setattr(device, name, self._watching(name, getattr(device, name)))
        self._watch_fences()
        self._methods.__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._methods.__exit__(*error)
        self._patches.undo()

    def note_read(self, method, tensor):
        if self._inside is None and not _is_on_host(tensor):
            self.waits.append(method)

    def _watch_fences(self):
        """A fence costs no wait if the host has waited for later work since."""
        waits = self.waits

        class WatchedFence(device.Fence):
            def __init__(self, target):
                super().__init__(target)
                self._waits_before = len(waits)

            def wait(self):
                if len(waits) == self._waits_before:
                    waits.append("fence")
                super().wait()

        self._patches.setattr(device, "Fence", WatchedFence)

    def _watching(self, name, real):
        def watched(*arguments, **options):
            if self._inside is not None:
                return real(*arguments, **options)
            self._inside = name
            try:
                result = real(*arguments, **options)
            finally:
                self._inside = None
            if name in _HOST_FUNCTIONS:
                _host_storages.add(result.untyped_storage())
            else:
                self.waits.append(name)
            return result

        return watched

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        result = operation(*arguments, **options)
        if self._inside not in (None, "to_device"):
            return result
        name = operation.overloadpacket.__name__
        inputs = _tensors_in((arguments, options))
        if self._inside is None and _would_wait(name, arguments, options, inputs):
            self.waits.append(name)
        if not operation.is_view:
            self.launches += 1
            self._note_allocations(name, inputs, _tensors_in(result))
        return result

    def _note_allocations(self, name, inputs, outputs):
        known = {tensor.untyped_storage() for tensor in inputs}
        fresh = {tensor.untyped_storage() for tensor in outputs} - known
        hidden_bytes = 0
        if name in _REDUCTIONS and inputs[0].dtype != outputs[0].dtype:
            hidden_bytes = inputs[0].numel() * outputs[0].element_size()
        if not fresh and not hidden_bytes:
            return
        self.allocations += 1
        if self.allocations - 1 == self._failing_allocation:
            raise torch.OutOfMemoryError("CUDA out of memory, as the test asked")
        for storage in fresh:
            self.live_bytes += storage.nbytes()
            weakref.finalize(storage, self._note_freed, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes + hidden_bytes)

    def _note_freed(self, size):
        self.live_bytes -= size


class _MethodWatch(TorchFunctionMode):
    """Tells a `DeviceWatch` of the methods that read a tensor's values into Python."""

    def __init__(self, watch):
        super().__init__()
        self._watch = watch

    def __torch_function__(self, function, types, arguments=(), options=None):
        name = getattr(function, "__name__", "")
        if name in _READING_METHODS:
            self._watch.note_read(name, arguments[0])
        return function(*arguments, **(options or {}))


def _tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if type(leaf) in (torch.Tensor, torch.nn.Parameter)]


def _is_on_host(tensor):
    return tensor.untyped_storage() in _host_storages


def _would_wait(name, arguments, options, inputs):
    if name in _WAITING_OPERATIONS:
        return True
    if name in _INDEXING and any(index is not None and index.dtype == torch.bool for index in arguments[1]):
        return True
    if name == "repeat_interleave":
        return options.get("output_size") is None
    places = set(map(_is_on_host, inputs))
    if name == "_to_copy":
        return places == {True} and not options.get("non_blocking")
    if name == "copy_":
        is_non_blocking = arguments[2] if len(arguments) > 2 else options.get("non_blocking")
        return len(places) == 2 and not is_non_blocking
    return len(places) == 2
