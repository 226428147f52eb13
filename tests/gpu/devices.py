"""What the tests ask of a GPU, and a stand-in that answers on the CPU. Both have the same members."""

import gc
import math
import weakref
from contextlib import contextmanager, nullcontext, suppress

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from simulations.bench.rehearsal import forced_device_path
from tests.support.weights import bits


def moved(state, name):
    """Copies a state to a device. It goes as integers, since torch cannot copy every dtype everywhere."""
    return {key: bits(tensor).to(name, copy=True).view(tensor.dtype) for key, tensor in state.items()}


class Gpu:
    """The first GPU. It owns nothing, so it can be sent to a rank."""

    name = "cuda"
    backend = "nccl"

    def size(self, real, rehearsed):
        return real

    def in_use(self):
        """A context that every process enters before it gives p2psync a tensor."""
        torch.cuda.set_device(0)
        return nullcontext()

    def synchronize(self):
        torch.cuda.synchronize()

    @contextmanager
    def slow_side_stream(self):
        """The block's work goes to a new stream, behind a delay. Whatever uses another stream gets ahead of it."""
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(500_000_000)  # cycles, about a quarter of a second
            yield

    def capture(self, function, *tensors):
        """Captures `function(*tensors)`, and returns what replays it on the memory that the tensors have now."""
        with self.slow_side_stream():
            function(*(tensor.clone() for tensor in tensors))  # libraries cannot set themselves up during a capture
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            function(*tensors)
        return graph.replay

    @contextmanager
    def watching_memory(self):
        """Gives a function that returns the most bytes that the block has held at once, so far."""
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield lambda: torch.cuda.max_memory_allocated() - before

    @contextmanager
    def with_free_memory(self, free_bytes):
        """Within the block, torch's allocator really fails beyond about this much. It does not fill the GPU."""
        gc.collect()
        torch.cuda.empty_cache()
        reserved = torch.cuda.memory_reserved()
        total = torch.cuda.mem_get_info()[1]
        filling = []
        try:
            # The allocator's cap does not count the gaps in what it has already reserved, so those are filled first.
            torch.cuda.set_per_process_memory_fraction(reserved / total)
            for power in range(30, 8, -1):
                with suppress(torch.OutOfMemoryError):
                    while True:
                        filling.append(torch.empty(1 << power, dtype=torch.uint8, device="cuda"))
            torch.cuda.set_per_process_memory_fraction((reserved + free_bytes) / total)
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
            filling.clear()


class RehearsalCpu:
    """The CPU, with p2psync's device path forced. It shows that the tests run, and nothing about streams or drivers."""

    name = "cpu"
    backend = "gloo"

    def size(self, real, rehearsed):
        return rehearsed

    def in_use(self):
        return forced_device_path()

    def synchronize(self):
        pass

    def slow_side_stream(self):
        return nullcontext()

    def capture(self, function, *tensors):
        aliases = [tensor.data for tensor in tensors]  # like a graph, they keep the memory and have no `_version` of it
        return lambda: function(*aliases)

    @contextmanager
    def watching_memory(self):
        with _CountedAllocations() as allocations:
            yield lambda: allocations.peak

    def with_free_memory(self, free_bytes):
        return _CountedAllocations(free_bytes)


class _CountedAllocations(TorchDispatchMode):
    """Counts the bytes that this thread's torch operations allocate, and fails as a GPU does beyond a limit."""

    def __init__(self, limit=math.inf):
        super().__init__()
        self._limit = limit
        self._held = 0
        self.peak = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        given = {storage.data_ptr() for storage in _storages_in((args, kwargs))}
        for storage in _storages_in(result):
            if storage.data_ptr() not in given:
                self._take(storage)
        return result

    def _take(self, storage):
        size = storage.nbytes()
        if self._held + size > self._limit:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
        self._held += size
        self.peak = max(self.peak, self._held)
        weakref.finalize(storage, self._give_back, size)

    def _give_back(self, size):
        self._held -= size


def _storages_in(values):
    return [leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
