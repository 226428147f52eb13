"""verl's own workers around a tiny model. Ray's processes import this, and only where verl is installed."""

import os
from contextlib import nullcontext
from itertools import chain
from types import SimpleNamespace
from unittest import mock

import ray
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3MoeConfig, Qwen3MoeForCausalLM
from verl.checkpoint_engine import CheckpointEngineRegistry, CheckpointEngineWorker
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.distributed import initialize_global_process_group_ray
from verl.workers.engine.fsdp import transformer_impl
from verl.workers.engine.fsdp.transformer_impl import FSDPEngine
from verl.workers.engine_workers import ActorRolloutRefWorker


def tiny_model():
    sizes = {"hidden_size": 64, "intermediate_size": 129, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=1001, tie_word_embeddings=True, **sizes))


def tiny_mixture():
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    return Qwen3MoeForCausalLM(Qwen3MoeConfig(vocab_size=1001, num_experts=3, num_experts_per_tok=2, **sizes))


class CpuEngine(FSDPEngine):
    """verl's FSDP engine with both of its exports. Its constructor and its training loop need a GPU."""

    def __init__(self, model):
        self.module = model
        self.model_config = SimpleNamespace(lora={}, hf_config=model.config)
        self._uses_fsdp2_cpu_offload_policy = False
        self._is_offload_param = False
        self._qat_enabled = False
        transformer_impl.get_device_id = lambda: "cpu"
        transformer_impl.log_gpu_memory_usage = lambda *args, **kwargs: None


class GatheringEngine:
    """Stands for an engine whose shards p2psync cannot place, such as Megatron."""

    def __init__(self, model):
        self.module = model
        self.first = []

    def get_per_tensor_param(self):
        gathered = ((name, value.full_tensor()) for name, value in self.module.state_dict().items())
        return chain(self.first, gathered), None


class Trainer(ActorRolloutRefWorker):
    """Keeps verl's `update_weights` and `execute_checkpoint_engine`."""

    def __init__(self, config):
        Worker.__init__(self)
        initialize_global_process_group_ray(backend="cpu:gloo")
        self._options = config.engine_kwargs[config.backend]
        self.checkpoint_engine = None
        self.start_over()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def start_over(self, make_model=tiny_model, engine=CpuEngine, cut_axis=0, **options):
        if self.checkpoint_engine is not None:
            self.checkpoint_engine._drop_publisher()
        torch.manual_seed(0)
        mesh = init_device_mesh("cpu", (self.world_size,))
        self.model = fully_shard(
            make_model(), mesh=mesh, shard_placement_fn=lambda it: Shard(cut_axis if it.dim() == 3 else 0)
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6)
        self.actor = SimpleNamespace(engine=engine(self.model))
        given = {**self._options, "publisher": {**self._options["publisher"], **options}}
        self.checkpoint_engine = CheckpointEngineRegistry.new(
            "p2psync", is_master=self.rank == 0, bucket_size=1, **given
        )

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def train(self):
        """Returns what verl's own gather makes of the new weights."""
        tokens = torch.randint(1001, (2, 16))
        self.model(tokens, labels=tokens).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        gathered = self.actor.engine.get_per_tensor_param()[0]
        return {name: value.clone() for name, value in gathered if name != "odd"}

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, *arguments, **options):
        is_sharded = isinstance(self.actor.engine, CpuEngine)
        with mock.patch.object(DTensor, "full_tensor", side_effect=AssertionError) if is_sharded else nullcontext():
            return await super().update_weights(*arguments, **options)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def yield_first(self, pairs):
        self.actor.engine.first = pairs


class Server:
    """Stands where verl has its adapter to vLLM or SGLang."""

    def __init__(self):
        self.weights = {}
        self.unfinished = None
        self.stops_early = False

    async def update_weights(self, weights, global_steps, wire_format):
        assert wire_format == "named_tensors"
        if self.stops_early:
            self.unfinished = weights
            self.stops_early = False
            await anext(weights)
            raise RuntimeError("the server gave up")
        self.weights = {name: tensor async for name, tensor in weights}


class Rollout(CheckpointEngineWorker):
    def __init__(self, config):
        super().__init__(SimpleNamespace(checkpoint_engine=config), None, Server())

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def weights(self):
        return self.server_adapter.weights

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
