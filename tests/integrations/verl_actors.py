"""verl's own workers around a tiny model. Ray's processes import this, and only where verl is installed."""

import os
from types import SimpleNamespace

import ray
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM
from verl.checkpoint_engine import CheckpointEngineRegistry, CheckpointEngineWorker
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.distributed import initialize_global_process_group_ray
from verl.workers.engine_workers import ActorRolloutRefWorker


def tiny_model():
    sizes = {"hidden_size": 64, "intermediate_size": 129, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=1001, tie_word_embeddings=True, **sizes))


class Trainer(ActorRolloutRefWorker):
    """Keeps verl's `update_weights` and `execute_checkpoint_engine`. Its training engines need a GPU."""

    def __init__(self, config):
        Worker.__init__(self)
        initialize_global_process_group_ray(backend="cpu:gloo")
        torch.manual_seed(0)
        self.model = fully_shard(tiny_model(), mesh=init_device_mesh("cpu", (self.world_size,)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6)
        self.actor = SimpleNamespace(engine=self)
        self.first = []
        options = config.engine_kwargs[config.backend]
        self.checkpoint_engine = CheckpointEngineRegistry.new(
            config.backend, is_master=self.rank == 0, bucket_size=1 << 20, **options
        )

    def get_per_tensor_param(self):
        def gathered():
            yield from self.first
            for name, value in self.model.state_dict().items():
                yield name, value.full_tensor()

        return gathered(), None

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def train(self):
        tokens = torch.randint(1001, (2, 16))
        self.model(tokens, labels=tokens).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {name: value.full_tensor().bfloat16() for name, value in self.model.state_dict().items()}

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def yield_first(self, pairs):
        self.first = pairs


class Server:
    """Stands where verl has its adapter to vLLM or SGLang."""

    def __init__(self):
        self.model = tiny_model().bfloat16()
        self.unfinished = None
        self.stops_early = False

    async def update_weights(self, weights, global_steps, wire_format):
        assert wire_format == "named_tensors"
        if self.stops_early:
            self.unfinished = weights
            self.stops_early = False
            await anext(weights)
            raise RuntimeError("the server gave up")
        self.model.load_state_dict({name: tensor async for name, tensor in weights}, assign=True)


class Rollout(CheckpointEngineWorker):
    def __init__(self, config):
        super().__init__(SimpleNamespace(checkpoint_engine=config), None, Server())

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def weights(self):
        return self.server_adapter.model.state_dict()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def stop_early(self):
        self.server_adapter.stops_early = True

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def pid(self):
        return os.getpid()


class Replica:
    def __init__(self, group):
        self.group = group
        self.workers = group.workers

    async def _nothing(self, **options):
        pass

    abort_all_requests = _nothing
    release_kv_cache = _nothing
    resume_kv_cache = _nothing
    resume_generation = _nothing


def start_group(kind, size, config, meeting_file):
    pool = RayResourcePool([size], use_gpu=False, max_colocate_count=1, name_prefix=meeting_file.name)
    actor = RayClassWithInitArgs(ray.remote(kind), config)
    environment = {"DIST_INIT_METHOD": meeting_file.as_uri()}  # torch's other way listens on every interface
    unused = {"master_addr": "127.0.0.1", "master_port": "0"}  # or verl starts one more process to choose them
    return RayWorkerGroup(pool, actor, use_gpu=False, device_name="cpu", worker_env=environment, **unused)
