import pytest

from simulations.bench.rehearsal import why_no_gpu
from tests.gpu.devices import Gpu, RehearsalCpu
from tests.gpu.routes import ROUTES, PatchRoute, SwarmRoute

DEVICES = [
    pytest.param(Gpu(), id="gpu", marks=pytest.mark.gpu),
    pytest.param(RehearsalCpu(), id="rehearsal", marks=pytest.mark.integrations),
]


@pytest.fixture(params=DEVICES)
def device(request):
    if isinstance(request.param, Gpu) and (reason := why_no_gpu()):
        pytest.skip(reason)
    with request.param.in_use():
        yield request.param


@pytest.fixture(scope="module")
def worker(module_nodes):
    """A subscriber with a node of its own. The first publisher only keeps the trainer's node up."""
    return module_nodes.subscriber(module_nodes.publisher().invite)


@pytest.fixture(params=ROUTES)
def route(request, device, module_nodes):
    """Each way from a trainer's tensors into a model's."""
    if request.param == "patch":
        yield PatchRoute()
        return
    worker = request.getfixturevalue("worker")
    with module_nodes.publisher(baseline=request.param) as publisher:
        yield SwarmRoute(publisher, worker)
