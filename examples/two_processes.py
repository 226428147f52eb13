"""A trainer and a worker on this machine: `python examples/two_processes.py`."""

import multiprocessing
import tempfile
from pathlib import Path

import torch

import p2psync

LOOPBACK = "127.0.0.1:0"
STEPS = 5


def build_model() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 512))


def work(invite: str, home: Path) -> None:
    """The worker: writes each new version into its own bf16 model."""
    model = build_model().bfloat16()
    version = 0
    with p2psync.Subscriber(invite, home, listen=LOOPBACK) as subscriber:
        while version < STEPS:
            subscriber.wait(version + 1, timeout=60)
            version = subscriber.apply(model)
            print(f"worker: serving version {version}", flush=True)


def train(folder: Path) -> None:
    """The trainer: starts the worker, publishes after each step, and waits until the worker's node has that version."""
    model = build_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    with p2psync.Publisher(folder / "trainer", listen=LOOPBACK, dtype="bfloat16") as publisher:
        worker = multiprocessing.get_context("spawn").Process(target=work, args=(publisher.invite, folder / "worker"))
        worker.start()
        for step in range(STEPS):
            batch = torch.randn(8, 512)
            torch.nn.functional.mse_loss(model(batch), batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            version = publisher.publish(model, step=step)
            publisher.wait(version, nodes=1, timeout=60)
            patch_bytes = publisher.status()["patch"]["patch_bytes"]
            print(f"trainer: version {version} took {patch_bytes:,} bytes", flush=True)
        worker.join()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(Path(folder))
