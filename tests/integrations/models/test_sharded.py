"""Four real ranks publish, take and save sharded mixtures of experts. The result is that of one process."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import p2psync
from p2psync.tensors import device
from p2psync.tensors.huggingface.config_files import config_files
from tests.integrations.models.conftest import saved_tensors
from tests.support.models import nudge
from tests.support.processes import LOOPBACK, PATIENCE
from tests.support.ranks import Job
from tests.support.weights import assert_same
from tests.support.zoo import model_of

pytestmark = [pytest.mark.integrations, pytest.mark.filterwarnings("ignore:.*its last blocks are partial")]

RANKS = 4
# Quarters of these cut through blocks of 128 and groups of 32, and the three experts leave one rank with none.
WIDE = {"hidden_size": 160, "moe_intermediate_size": 96, "shared_expert_intermediate_size": 416, "num_experts": 3}

kept = {}  # on each rank


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    started = Job(tmp_path_factory.mktemp("ranks"), RANKS)
    yield started
    started.close()


@pytest.fixture(scope="module")
def follower(job, module_nodes):
    return module_nodes.subscriber(job.run(open_clients)[0], "follower")


def open_clients():
    warnings.simplefilter("ignore")
    kept["publisher"] = p2psync.Publisher("trainer", LOOPBACK, linger=0)
    kept["subscriber"] = p2psync.Subscriber(kept["publisher"].invite, "worker", LOOPBACK)
    kept["mesh"] = init_device_mesh("cpu", (RANKS,))
    return kept["publisher"].invite


def model_at(architecture, step, **settings):
    return nudge(model_of(architecture, **settings), step)


def under_fsdp2(model):
    for module in model.modules():
        if type(module).__name__.endswith("DecoderLayer"):
            fully_shard(module, mesh=kept["mesh"])
    return fully_shard(model, mesh=kept["mesh"])


def cut_along(model, axis):
    """As tensor parallelism leaves a state dict."""
    placement = lambda tensor: Shard(axis % tensor.ndim) if tensor.ndim > 1 else Replicate()  # noqa: E731
    return {name: distribute_tensor(each, kept["mesh"], [placement(each)]) for name, each in model.state_dict().items()}


def publish(architecture, step, how, quantize=None, settings=()):
    model = model_at(architecture, step, **dict(settings))
    publisher = kept["publisher"]
    publisher.dtype = "bfloat16" if quantize else None
    publisher.quantize = quantize
    publisher.files = config_files(model)
    with pytest.MonkeyPatch.context() as patch:
        if how == "on a device":
            patch.setattr(device, "is_on_device", lambda tensor: True)
            patch.setattr(device, "SLAB_BYTES", 1 << 17)
        if how == "stream":
            return publisher.publish(iter(cut_along(model, 0).items()))
        return publisher.publish(cut_along(model, how) if isinstance(how, int) else under_fsdp2(model))


def apply_and_compare(architecture, step, how, version):
    kept["subscriber"].wait(version, PATIENCE)
    if step == 1:
        model = model_of(architecture, seed=5)
        kept["served"] = cut_along(model, how) if isinstance(how, int) else under_fsdp2(model)
    kept["subscriber"].apply(kept["served"])
    state = kept["served"] if isinstance(how, int) else kept["served"].state_dict()
    assert_same({name: each.full_tensor() for name, each in state.items()}, model_at(architecture, step).state_dict())


@pytest.mark.parametrize("how", ["fsdp2", -2, -1])
@pytest.mark.parametrize(
    "architecture", ["MixtralForCausalLM", "HrmTextForCausalLM", "Qwen2_5_VLForConditionalGeneration"]
)
def test_shards_are_published_under_the_saved_names_and_take_those(job, follower, tmp_path, architecture, how):
    for step in (1, 2):
        version = job.run(publish, architecture, step, how)[0]
        follower.wait(version, PATIENCE)
        assert_same(follower.state_dict(), saved_tensors(model_at(architecture, step), tmp_path / str(step))[0])
        job.run(apply_and_compare, architecture, step, how, version)


@pytest.mark.parametrize("quantize", ["fp8", "fp8-block", "int4"])
def test_quantising_gives_the_same_bits_however_the_model_is_sharded(job, follower, pair, quantize):
    for step, how in enumerate(["fsdp2", "fsdp2", "on a device", -2, -1, "stream"]):
        follower.wait(job.run(publish, "Qwen2MoeForCausalLM", step, how, quantize, WIDE)[0], PATIENCE)
        whole = pair.publish(model_at("Qwen2MoeForCausalLM", step, **WIDE), "bfloat16", quantize)
        assert_same(follower.state_dict(), whole)
        assert follower.files() == pair.subscriber.files()


def save_with_an_optimizer(folder):
    model = under_fsdp2(model_at("MixtralForCausalLM", 3))
    weights, state = get_state_dict(model, torch.optim.AdamW(model.parameters(), 0.0, weight_decay=0))
    dcp.save(
        {"app": {"model": weights, "optimizers": state, "progress": {"step": 3}}}, checkpoint_id=folder / "trainer"
    )
    columns = cut_along(model_at("MixtralForCausalLM", 3), -1)
    dcp.save(columns | {"optimizer": state, "train_state": {"step": torch.tensor(3)}}, checkpoint_id=folder / "flat")
    dist.barrier()


def test_a_folder_that_ranks_have_saved_is_published_as_the_model(job, follower, pair, tmp_path):
    job.run(save_with_an_optimizer, tmp_path / "step_3")
    model = model_at("MixtralForCausalLM", 3)
    saved, files = saved_tensors(model, tmp_path / "saved")
    for folder in (tmp_path / "step_3", tmp_path / "step_3/flat"):
        assert_same(pair.publish(folder), model.state_dict())
        assert_same(pair.publish(folder, files=files), saved)
    expected = pair.publish(model, "bfloat16", "int4")
    assert_same(pair.publish(tmp_path / "step_3/trainer", "bfloat16", "int4", files=files), expected)
    assert pair.publisher.status()["patch"]["step"] == 3
