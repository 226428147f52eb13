"""However ranks hold a model, its root is the one that a single process gives it."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import Replicate, Shard

from p2psync import Slice
from p2psync.tensors import device
from tests.client.owners.trainer import by_rows, cut, each_tells_private_bytes, model_bytes, own, state_at
from tests.support.processes import PATIENCE
from tests.support.weights import assert_same

pytestmark = pytest.mark.integrations


def test_each_host_holds_and_encodes_its_part(trainer, nodes, root_of):
    trainer.start("aabb")
    whole = nodes.subscriber(trainer.invite)
    part = nodes.subscriber(trainer.invite, "part", only="layers.[01].*")
    for step in range(3):
        version = trainer.publish(by_rows, step)
        state = state_at(step)
        assert trainer.status()["root"] == root_of(state)
        assert trainer.call("wait", nodes=2, timeout=PATIENCE) == 2
        assert whole.wait(version, PATIENCE) == part.wait(version, PATIENCE) == step + 1
        assert_same(whole.state_dict(), state)
        assert_same(part.state_dict(), {name: state[name] for name in ("layers.0.weight", "layers.1.weight")})
    shares = [trainer.owner_status(number).share_bytes for number in range(2)]
    assert sum(shares) == model_bytes() and max(shares) < 0.55 * model_bytes()
    assert {path.name for path in trainer.home.glob("nodes/*/*.key")} == {"identity.key"}
    # Only the two small tensors have a segment that both hosts hold some of.
    assert sum(trainer.run(each_tells_private_bytes)) < 0.03 * model_bytes()
    between_hosts = sum(trainer.sent[one][other] + trainer.sent[other][one] for one in (0, 1) for other in (2, 3))
    assert between_hosts < trainer.status()["patch"]["patch_bytes"] / 4

    nodes.run("export", 2, "--home", "trainer", "-o", "second")
    assert_same(load_file(nodes.folder / "second/model.safetensors"), state_at(1))
    assert trainer.call("rollback", 1) == 4
    whole.wait(4, PATIENCE)
    assert_same(whole.state_dict(), state_at(0))
    whole.wait(trainer.publish(by_rows, 3), PATIENCE)
    assert_same(whole.state_dict(), state_at(3))
    assert trainer.status()["patch"]["patch_bytes"] < model_bytes() / 20

    save_file(state_at(4), nodes.folder / "saved.safetensors")
    whole.wait(trainer.publish(str, nodes.folder / "saved.safetensors"), PATIENCE)
    assert_same(whole.state_dict(), state_at(4))
    assert trainer.status()["patch"]["patch_bytes"] < model_bytes() / 20


def odd_tensors(step):
    generator = torch.Generator().manual_seed(1)
    given = {
        "rows": (torch.randn(1401, 901, generator=generator), Shard(0)),
        "columns": (torch.randn(1201, 1001, generator=generator), Shard(1)),
        "middle": (torch.randn(5, 7, 3, generator=generator), Shard(1)),
        "bytes": (torch.randint(100, (50, 7), dtype=torch.uint8, generator=generator), Shard(1)),
        "two rows": (torch.arange(2), Shard(0)),
        "replicated": (torch.randn(900_000, generator=generator), Replicate()),
        "empty": (torch.randn(0, 4), Shard(0)),
    }
    for tensor, _ in list(given.values()) * step:
        tensor += (torch.rand(tensor.shape, generator=generator) < 0.01).to(tensor.dtype)
    if step >= 2:
        given["columns"][0][:, -300:] += 1  # one shard goes whole, and the others as changes
    if step >= 3:
        del given["middle"]
        given["added"] = torch.ones(3, 3), Shard(1)
        given["rows"] = given["rows"][0], Shard(1)
    return given


def odd_shards(step, is_streamed):
    shards = {name: cut(*it) for name, it in odd_tensors(step).items()}
    return iter(shards.items()) if is_streamed else shards


@pytest.mark.filterwarnings("ignore:.*fp32")
def test_any_axis_and_dtype_with_a_node_for_each_rank(trainer, root_of):
    trainer.start("aaa", node_per="rank")
    for step, is_streamed in enumerate([True, False, True, False, True]):
        trainer.publish(odd_shards, step, is_streamed)
        assert trainer.status()["root"] == root_of({name: whole for name, (whole, _) in odd_tensors(step).items()})
    assert len(list(trainer.home.glob("nodes/*"))) == 3


def stages(step):
    """Two pipeline stages of two ranks, which share `odd` by columns, and have one expert each."""
    stage, side = divmod(dist.get_rank(), 2)
    state = state_at(step)
    expert = f"layers.{dist.get_rank()}.weight"
    if stage == 0:
        return {expert: state[expert], "norm": state["norm"]}
    columns = slice(0, 100) if side == 0 else slice(100, 301)
    return {expert: state[expert], "odd": Slice(state["odd"][:, columns], (1001, 301), (0, columns.start))}


def stages_with(fault):
    state = stages(1)
    rank = dist.get_rank()
    if fault == "gap" and rank == 3:
        state["odd"] = Slice(state["odd"].tensor[:, 1:], (1001, 301), (0, 101))
    elif fault == "overlap" and rank == 3:
        state["odd"] = Slice(state["odd"].tensor, (1001, 301), (0, 99))
    elif fault == "outside" and rank == 3:
        state["odd"] = Slice(state["odd"].tensor, (1001, 301), (0, 101))
    elif fault == "dtype" and rank == 1:
        state["norm"] = state["norm"].half()
    elif fault == "values" and rank == 1:
        state["norm"] = state["norm"] + 1
    elif fault == "nothing" and rank == 1:
        state = {}
    return state


def test_ranks_may_hold_different_names_and_plain_slices(trainer, root_of):
    trainer.start("aabb")
    trainer.publish(stages, 0)
    assert trainer.status()["root"] == root_of(state_at(0))
    for fault, words in {
        "gap": "no rank holds 'odd'[0:1001, 100:101]: only ranks 2 and 3 brought any of it",
        "overlap": "the parts of 'odd' on ranks 2 and 3 overlap",
        "outside": "the Slice of 'odd' is [1001, 201] at offset [0, 101], which does not lie in",
        "dtype": "'norm' is BF16 [1024] on rank 0, and F16 [1024] on rank 1",
        "values": "ranks 0 and 1 hold different values of 'norm'",
        "nothing": "'layers.1.weight' would vanish from the weights, as rank 1 brought no tensors",
    }.items():
        error = trainer.try_to_publish(stages_with, fault)
        assert str(error).startswith("UsageError") and words in error
    assert trainer.publish(stages, 1) == 2
    assert trainer.status()["root"] == root_of(state_at(1))
    assert trainer.status()["patch"]["patch_bytes"] < model_bytes() / 20


def with_a_late_replica(step):
    state = stages(step)
    if step >= 2 and dist.get_rank() == 2:
        state["layers.0.weight"] = state_at(step)["layers.0.weight"]
    return state


def each_pretends_a_device(is_pretending):
    own.pretence = getattr(own, "pretence", mock.patch.object(device, "is_on_device", return_value=True))
    (own.pretence.start if is_pretending else own.pretence.stop)()


def test_ranks_that_must_compare_again_do_not_trust_their_devices_copies(trainer, root_of):
    trainer.start("aabb", baseline="device")
    trainer.run(each_pretends_a_device, True)
    try:
        for step in range(3):
            trainer.publish(with_a_late_replica, step)
            assert trainer.status()["root"] == root_of(state_at(step))
    finally:
        trainer.run(each_pretends_a_device, False)


def test_one_node_for_the_job_names_the_cure_for_different_names(trainer):
    trainer.start("aabb", node_per="job")
    assert "node_per='host'" in trainer.try_to_publish(stages, 0)


def llama(step):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 640, "num_attention_heads": 4, "vocab_size": 500}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    )
    with torch.no_grad():
        for parameter in list(model.parameters()) * step:
            parameter += 1e-5 * torch.randn_like(parameter)
    return model


def sharded_llama(step):
    from torch.distributed.fsdp import fully_shard

    model = llama(step)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=own.mesh)
    return model


def llama_in_stages(step):
    model = llama(step)
    names = [("model.embed", "model.layers.0."), ("model.layers.1.",), ("model.norm", "lm_head")][dist.get_rank()]
    return {name: tensor.clone() for name, tensor in model.state_dict().items() if name.startswith(names)}


@pytest.mark.parametrize("quantize", ["fp8-block", "int4"])
def test_quantised_shards_and_stages(trainer, nodes, quantize):
    files = {"config.json": llama(0).config.to_json_string().encode()}
    alone = nodes.publisher("alone", dtype="bfloat16", quantize=quantize, files=files)
    trainer.start("abb", dtype="bfloat16", quantize=quantize, files=files)
    for step, make in enumerate([sharded_llama, sharded_llama, llama_in_stages]):
        trainer.publish(make, step)
        weights = llama(step) if make is sharded_llama else llama(step).state_dict()
        alone.wait(alone.publish(weights), nodes=0, timeout=PATIENCE)
        assert trainer.status()["root"] == alone.status()["root"], step
