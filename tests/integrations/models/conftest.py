import pytest
import transformers
from safetensors.torch import load_file

from tests.support.processes import PATIENCE

transformers.logging.disable_progress_bar()


class Pair:
    """A trainer and a worker, which all the tests of a file share."""

    def __init__(self, nodes):
        self.publisher = nodes.publisher()
        self.subscriber = nodes.subscriber(self.publisher.invite)

    def publish(self, weights, dtype=None, quantize=None, keep_dtype=(), files=()):
        publisher = self.publisher
        publisher.dtype = dtype
        publisher.quantize = quantize
        publisher.keep_dtype = keep_dtype
        publisher.files = dict(files)
        self.subscriber.wait(publisher.publish(weights), PATIENCE)
        return self.subscriber.state_dict()

    def saved(self, folder):
        self.subscriber.save(folder)
        return folder


@pytest.fixture(scope="module")
def pair(module_nodes):
    return Pair(module_nodes)


def saved_tensors(model, folder):
    """What `save_pretrained` writes, with the config that it writes beside that."""
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors"), {"config.json": (folder / "config.json").read_bytes()}
