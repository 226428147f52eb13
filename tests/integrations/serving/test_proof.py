"""The proof of an update path, on a small torch model with paths that are right and paths that are wrong."""

from contextlib import closing

import pytest
import torch

from p2psync.codec.checksum import checksum
from p2psync.integrations.serving.proof import NoProofError, Proof, ProofError, probe_tokens
from p2psync.integrations.serving.proof_weights import altered, part_of
from p2psync.tensors import views
from p2psync.tensors.writing.model_writer import copy_version

pytestmark = pytest.mark.integrations

VOCABULARY, WIDTH = 9000, 64  # the embedding has more than one segment
LAYERS = ["self_attn.o.weight", "mlp.gate.weight", "mlp.experts.0.weight"]


@pytest.fixture(scope="module")
def session(module_nodes):
    torch.manual_seed(0)
    state = {name: torch.randn(WIDTH, WIDTH).bfloat16() / 8 for name in LAYERS}
    state["mlp.experts.0.weight"].zero_()
    state |= {"embed.weight": torch.randn(VOCABULARY, WIDTH).bfloat16() / 8, "order": torch.arange(WIDTH)}
    publisher = module_nodes.publisher()
    publisher.wait(publisher.publish(state), nodes=0)
    return publisher._session


class Engine:
    def __init__(self, session, folder, noise=0.0):
        with session.lease() as lease:
            self.state = copy_version(lease, 1)
            self.proof = Proof(lease, folder)
        self.noise = noise

    def measure(self):
        tokens = torch.tensor(probe_tokens(VOCABULARY))
        embedding = self.state["embed.weight"].float()
        hidden = embedding[tokens[:-1]][:, self.state["order"]]
        for name in LAYERS:
            hidden = hidden + hidden @ self.state[name].float()
        logprobs = (hidden @ embedding.T).log_softmax(-1).gather(1, tokens[1:, None]).flatten()
        return (logprobs + self.noise * torch.randn_like(logprobs)).tolist()

    def write_densely(self, lease, but=None):
        for name, entry in lease.weights.table.tensors.items():
            if name != but:
                views.bytes_of(self.state[name])[:] = lease.weights.read_whole(entry)

    def write_changes(self, lease):
        (changes,) = lease.changes
        for index in changes.segments:
            entry, start, size, *_ = lease.weights.table.segments[index]
            changes.read(index).write_to(views.bytes_of(self.state[entry.name])[start : start + size])
        for entry, expected in lease.checksums.items():
            assert checksum(views.bytes_of(self.state[entry.name]), 0) == expected


@pytest.mark.parametrize("noise", [0.0, 0.001])
@pytest.mark.parametrize("path", ["write_densely", "write_changes"])
def test_a_right_path_passes_and_leaves_the_version(session, tmp_path, path, noise):
    engine = Engine(session, tmp_path, noise)
    before = {name: tensor.clone() for name, tensor in engine.state.items()}
    with closing(engine.proof):
        engine.proof.run(getattr(engine, path), engine.measure)
    assert all(torch.equal(tensor, before[name]) for name, tensor in engine.state.items())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("missed", "part"), list(zip([*LAYERS, "embed.weight"], ["attention", "feed", "experts", "other"], strict=True))
)
def test_a_path_that_misses_one_part_fails_and_another_can_be_tried(session, tmp_path, missed, part):
    engine = Engine(session, tmp_path)
    with pytest.raises(ProofError, match=f"{part}.* did not move"):
        engine.proof.run(lambda lease: engine.write_densely(lease, but=missed), engine.measure)
    engine.proof.run(engine.write_densely, engine.measure)


@pytest.mark.parametrize("spoil", [lambda weight: weight.T.clone(), lambda weight: weight * torch.nan])
def test_a_path_that_holds_a_tensor_otherwise_than_a_load_fails(session, tmp_path, spoil):
    def write(lease):
        engine.write_densely(lease)
        engine.state[LAYERS[0]] = spoil(engine.state[LAYERS[0]]).contiguous()

    engine = Engine(session, tmp_path, noise=0.001)
    with pytest.raises(ProofError, match="written back"):
        engine.proof.run(write, engine.measure)


def test_a_proof_that_cannot_begin_writes_nothing(session, tmp_path):
    (tmp_path / "file").touch()
    engine = Engine(session, tmp_path / "file")
    with pytest.raises(NoProofError, match="cannot be written"):
        engine.proof.run(pytest.fail, engine.measure)
    with pytest.raises(NoProofError, match="not numbers"):
        Engine(session, tmp_path).proof.run(pytest.fail, lambda: [-1.0, float("nan")])


@pytest.mark.parametrize("name", ["weight", "weight_scale"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"])
def test_other_weights_are_finite_and_scales_stay_positive(dtype, name):
    tensor = torch.tensor([0.0, 0.5, 3.0]).repeat(10, 10).to(getattr(torch, dtype))
    other = torch.from_numpy(altered(views.entry_for(name, tensor), views.bytes_of(tensor))).view(tensor.dtype)
    changed = other.double()[other.double() != tensor.double().flatten()]
    assert set(changed.tolist()) == ({0.0625, -0.5, -3.0} if name == "weight" else {0.0625, 0.25, 1.5})


def test_packed_weights_are_altered_and_indices_are_not():
    packed = torch.zeros(4, 4, dtype=torch.int32)
    entry = views.entry_for("mlp.up.weight_packed", packed)
    assert part_of(entry) == "feed-forward layers" and altered(entry, views.bytes_of(packed)).any()
    assert part_of(views.entry_for("mlp.up.g_idx", packed)) is None
    assert len(probe_tokens(4, context=16)) == 14 and max(probe_tokens(4)) < 4
