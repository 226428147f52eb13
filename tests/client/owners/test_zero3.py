"""Real DeepSpeed ZeRO-3, on the CPU."""

import os
from contextlib import closing
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import p2psync
from tests.support.processes import LOOPBACK, PATIENCE
from tests.support.ranks import Job
from tests.support.weights import assert_same

pytestmark = pytest.mark.integrations

ZERO3 = {
    "train_micro_batch_size_per_gpu": 2,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 100, "reduce_bucket_size": 10**5},
    "zero_allow_untested_optimizer": True,
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with closing(Job(tmp_path_factory.mktemp("ranks"), 2)) as started:
        started.run(each_imports_deepspeed)
        yield started


def each_imports_deepspeed():
    rank = str(dist.get_rank())
    os.environ.update(DS_ACCELERATOR="cpu", RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GROUP_RANK=rank, TRITON_HOME=os.getcwd())
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # or it compiles a faster all_reduce, for minutes


def llama():
    """Its odd sizes make ZeRO-3 cut some tensors in the middle of a row."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 129, "num_attention_heads": 4, "vocab_size": 1001}
    config = transformers.LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config)


def gathered(model):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: tensor.bfloat16().clone() for name, tensor in model.state_dict().items()}


def without_gathers(publisher):
    publish = publisher.publish

    def guarded(*arguments):
        with mock.patch("deepspeed.runtime.zero.partition_parameters._dist_allgather_fn", side_effect=AssertionError):
            return publish(*arguments)

    publisher.publish = guarded
    return publisher


def each_trains(home, node_per):
    import deepspeed

    model = llama()
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters(), 2e-6), config=ZERO3)
    with without_gathers(p2psync.Publisher(home, LOOPBACK, dtype="bfloat16", linger=0, node_per=node_per)) as publisher:
        for _ in range(2):
            tokens = torch.randint(1001, (2, 8), generator=torch.Generator().manual_seed(dist.get_rank()))
            engine.backward(engine(tokens, labels=tokens).loss)
            engine.step()
            assert not model.model.embed_tokens.weight.numel()
            publisher.wait(publisher.publish(engine), nodes=0, timeout=PATIENCE)
        with deepspeed.zero.GatheredParameters([model.model.layers[0].mlp.up_proj.weight], modifier_rank=0):
            model.model.layers[0].mlp.up_proj.weight.data[0] += 1  # which reaches the partitions only after the block
            publisher.wait(publisher.publish(engine), nodes=0, timeout=PATIENCE)
        return gathered(model), publisher.status()


def each_trains_with_the_callback(home):
    import transformers

    from p2psync.integrations.trl import PublishCallback

    quiet = {
        "report_to": [],
        "disable_tqdm": True,
        "save_strategy": "no",
        "dataloader_pin_memory": False,
        "optim": "adamw_torch",
    }
    steps = {"max_steps": 2, "learning_rate": 2e-6, "per_device_train_batch_size": 2}
    arguments = transformers.TrainingArguments("out", deepspeed=ZERO3, **quiet, **steps)
    tokens = torch.randint(1001, (16, 8), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in tokens]
    model = llama()
    with without_gathers(p2psync.Publisher(home, LOOPBACK, linger=0, node_per="host")) as publisher:
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=[PublishCallback(publisher)]).train()
        assert not model.model.embed_tokens.weight.numel()
        publisher.wait(nodes=0, timeout=PATIENCE)
        return gathered(model), publisher.status()


def check(nodes, state, status):
    assert status["version"] == 3
    assert status["patch"]["changed"] > 0 and status["patch"]["patch_bytes"] < status["patch"]["dense_bytes"] / 10
    nodes.run("export", "--home", "trainer", "-o", "out")
    assert_same(load_file(nodes.folder / "out/model.safetensors"), state)


@pytest.mark.parametrize("node_per", ["job", "host"])
def test_an_engine_publishes_without_a_gather(job, nodes, node_per):
    check(nodes, *job.run(each_trains, nodes.folder / "trainer", node_per)[0])


def test_the_callback_publishes_from_a_trainer(job, nodes):
    check(nodes, *job.run(each_trains_with_the_callback, nodes.folder / "trainer")[0])
