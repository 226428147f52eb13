"""verl's manager and workers, as actors of a local Ray, with p2psync between them."""

import asyncio
import importlib.util
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

import p2psync
from p2psync.ipc.connection import status_if_running
from p2psync.store.home.home import Home
from tests.support.processes import LOOPBACK, PATIENCE, eventually, is_gone
from tests.support.weights import assert_same

ROOT = Path(__file__).parents[2]
HAS_VERL = importlib.util.find_spec("verl") is not None

pytestmark = [pytest.mark.engines, pytest.mark.skipif(not HAS_VERL, reason="needs verl: run 'make test-verl'")]


@pytest.fixture(scope="module")
def ray():
    """Kept off the network. Ray reads some of these as it is imported."""
    assert "ray" not in sys.modules
    with tempfile.TemporaryDirectory(prefix="ray") as folder, pytest.MonkeyPatch.context() as patch:
        # Without this file Ray asks the clouds' metadata addresses where it runs, even with usage statistics off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            "HOME": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use loopback, and look for no route outside
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "RAY_worker_niceness": "0",  # as low as Ray sets it, its workers starve on a busy machine
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": str(ROOT),
        }
        for name, value in environment.items():
            patch.setenv(name, value)
        import ray

        try:
            ray.init(
                "local",
                num_cpus=5,
                num_gpus=0,
                include_dashboard=False,
                object_store_memory=100 << 20,
                _temp_dir=folder,
            )
            assert ray.util.get_node_ip_address() == "127.0.0.1"
            yield ray
        finally:
            ray.shutdown()


@pytest.fixture(scope="module")
def job(ray, tmp_path_factory):
    """Configured by the page's snippet, and never told where the engine is: verl finds it by its entry point."""
    from omegaconf import OmegaConf
    from verl.checkpoint_engine import CheckpointEngineManager
    from verl.utils.config import omega_conf_to_dataclass
    from verl.workers.config import CheckpointEngineConfig

    from tests.integrations import verl_actors as actors

    folder = tmp_path_factory.mktemp("verl")
    (snippet,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/integrations/verl.md").read_text(), re.DOTALL)
    listen = {"listen": LOOPBACK}
    local = {"home": str(folder), "timeout": PATIENCE, "publisher": listen | {"linger": 0}, "subscriber": listen}
    given = OmegaConf.create(snippet).actor_rollout_ref.rollout.checkpoint_engine
    given = OmegaConf.merge(given, {"engine_kwargs": {"p2psync": local}})
    config = omega_conf_to_dataclass(given, CheckpointEngineConfig)
    trainer = actors.start_group(actors.Trainer, 2, config, folder / "trainers")
    replicas = [actors.Replica(actors.start_group(actors.Rollout, 1, config, folder / name)) for name in "ab"]
    manager = CheckpointEngineManager(config, trainer, replicas)
    job = SimpleNamespace(folder=folder, config=config, trainer=trainer, manager=manager, actors=actors)
    yield job
    pids = [status.pid for status in node_statuses(job).values()]
    for worker in [*trainer.workers, *(worker for replica in manager.replicas for worker in replica.workers)]:
        ray.kill(worker)
    eventually(lambda: all(map(is_gone, pids)))


def node_statuses(job):
    homes = [path for path in sorted(job.folder.iterdir()) if path.is_dir()]
    return {path.name.partition("-")[0]: status for path in homes if (status := status_if_running(Home(path)))}


def step(job, number, uncast=()):
    gathered, _ = job.trainer.train()
    sent = {name: tensor if name in uncast else tensor.bfloat16() for name, tensor in gathered.items()}
    metrics = job.manager.update_weights(number)
    for replica in job.manager.replicas:
        assert_same(replica.group.weights()[0], sent)
    return metrics


def test_each_step_arrives_as_a_patch_through_nodes_that_last(job):
    first = step(job, 0)
    before = node_statuses(job)
    later = [step(job, number) for number in (1, 2, 2, None)]  # verl may repeat a step's number, or give none
    after = node_statuses(job)
    assert [each["p2psync/version"] - first["p2psync/version"] for each in later] == [1, 2, 3, 4]
    assert all(0 < each["p2psync/patch_bytes"] < each["p2psync/dense_bytes"] / 10 for each in later)
    assert len(list(job.folder.glob("rollout-*/"))) == len(after["trainer"].peers) == 1
    assert [after[name].pid for name in ("trainer", "rollout")] == [before[name].pid for name in ("trainer", "rollout")]
    assert after["rollout"].bytes_received - before["rollout"].bytes_received < first["p2psync/dense_bytes"] / 2


def test_a_server_that_stops_reading_does_not_hold_up_the_next_step(job):
    job.manager.replicas[0].group.stop_early()
    with pytest.raises(RuntimeError, match="the server gave up"):
        step(job, 10)
    step(job, 11)


@pytest.mark.parametrize(("node_per", "cut_axis"), [("job", 0), ("rank", 0), ("job", 1)])
def test_shards_of_experts_arrive_as_verl_would_gather_them(job, node_per, cut_axis):
    router = "model.layers.0.mlp.gate.weight"
    job.trainer.start_over(job.actors.tiny_mixture, cut_axis=cut_axis, node_per=node_per, keep_dtype=[router])
    step(job, 15, uncast=[router])
    metrics = step(job, 16, uncast=[router])
    assert metrics["p2psync/patch_bytes"] < metrics["p2psync/dense_bytes"] / 10
    assert "model.layers.0.mlp.experts.2.up_proj.weight" in job.manager.replicas[0].group.weights()[0]


def test_a_failure_on_rank_0_leaves_no_rank_in_a_collective(job, ray):
    job.trainer.start_over(engine=job.actors.GatheringEngine)
    step(job, 20)
    job.trainer.yield_first([("odd", "no tensor")])
    master, other = job.trainer.update_weights(global_steps=21, mode="p2psync")
    with pytest.raises(p2psync.Error, match="'odd' is a str"):
        ray.get(master, timeout=PATIENCE)
    assert ray.get(other, timeout=PATIENCE) == {}
    job.trainer.yield_first([])
    step(job, 22)


def test_a_replica_goes_on_when_the_one_that_started_the_node_is_removed(job, ray):
    step(job, 30)
    node = node_statuses(job)["rollout"].pid
    (owner,) = [each for each in job.manager.replicas if each.group.pid() == [psutil.Process(node).ppid()]]
    job.manager.remove_replicas([owner])
    ray.kill(owner.workers[0])
    eventually(lambda: is_gone(node))
    late = job.actors.start_group(job.actors.Rollout, 1, job.config, job.folder / "late")
    job.manager.add_replicas([job.actors.Replica(late)])
    step(job, 31)


@pytest.fixture
def engine(ray, tmp_path):
    from verl.checkpoint_engine import CheckpointEngineRegistry

    def engine(**options):
        local = {"home": str(tmp_path), "publisher": {"listen": LOOPBACK, "linger": 0}, "subscriber": {"listen": []}}
        return CheckpointEngineRegistry.new("p2psync", bucket_size=1, **local | options)

    return engine


def test_a_worker_takes_no_version_but_that_of_its_step(engine):
    sender = engine(is_master=True)
    receiver = engine(timeout=PATIENCE)

    def begin():
        _, arguments = sender.build_topology(1, 1, [sender.prepare(), receiver.prepare()])
        receiver.init_process_group(**{name: values[0] for name, values in arguments.items()})

    def send(number):
        asyncio.run(sender.send_weights([("w", torch.tensor([number]))], number))

    async def receive(number):
        return [(name, tensor.item()) async for name, tensor in receiver.receive_weights(number)]

    async def receive_past_the_end(number):
        async for _ in receiver.receive_weights(number):
            receiver.finalize()

    begin()
    send(5)
    assert asyncio.run(receive(5)) == [("w", 5)]
    with pytest.raises(p2psync.Error, match="was ended while"):
        asyncio.run(receive_past_the_end(5))
    with pytest.raises(p2psync.Error, match="step 6 should be version 1, but the swarm is at version 1, of step 5"):
        asyncio.run(receive(6))
    begin()
    receiver._timeout = 0.2
    with pytest.raises(TimeoutError, match="holds version 1"):
        asyncio.run(receive(5))
    send(7)
    send(7)
    receiver._follower.wait(3, PATIENCE)
    with pytest.raises(p2psync.Error, match="should be version 2, but the swarm is at version 3"):
        asyncio.run(receive(7))


def test_quantised_weights_reach_the_rollout_workers(engine, tmp_path):
    from tests.support.zoo import model_of

    model = model_of("MixtralForCausalLM")
    model.config.save_pretrained(tmp_path / "base")
    options = {"listen": LOOPBACK, "linger": 0, "dtype": "bfloat16", "quantize": "fp8-block"}
    sender = engine(is_master=True, publisher=options | {"files": str(tmp_path / "base")})
    receiver = engine(timeout=PATIENCE)
    _, arguments = sender.build_topology(1, 1, [sender.prepare(), receiver.prepare()])
    receiver.init_process_group(**{name: values[0] for name, values in arguments.items()})

    async def transfer():
        await sender.send_weights(model.state_dict().items(), 1)
        return {name: tensor async for name, tensor in receiver.receive_weights(1)}

    state = asyncio.run(transfer())
    name = "model.layers.1.block_sparse_moe.experts.3.w2.weight"
    assert state[name].dtype == torch.bfloat16 and not any("scale" in name for name in state)
    trained = model.model.layers[1].mlp.experts.down_proj[3]
    torch.testing.assert_close(state[name].float(), trained, rtol=0.07, atol=1e-4)
    assert state[name].unique().numel() < 256 < trained.bfloat16().unique().numel()


def test_bad_options_are_refused_as_the_job_starts(engine):
    with pytest.raises(ValueError, match=r"engine_kwargs\.p2psync\.home"):
        engine(home=None)
    with pytest.raises(ValueError, match="publisher has no option 'dtpye'"):
        engine(publisher={"dtpye": "bfloat16"})
    with pytest.raises(ValueError, match="timeout"):
        engine(timeout=-1)
    with pytest.raises(ValueError, match="exactly one trainer rank"):
        engine().build_topology(2, 1, [{}, {}, {}])


def test_it_can_be_imported_before_verl(ray):
    """As `custom_backend_module` or a pickle does. verl then loads the entry point of a module that is half made."""
    program = "import p2psync.integrations.verl as ours; print(ours.CheckpointEngineRegistry.get('p2psync').__name__)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split()[-1] == "SwarmCheckpointEngine"
