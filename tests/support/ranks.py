"""Real gloo ranks on loopback, which stay up between tests and run the functions that they are sent."""

import multiprocessing
import os
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.support.processes import PATIENCE


class Job:
    def __init__(self, folder, size):
        context = multiprocessing.get_context("spawn")
        self._pipes = []
        self._processes = []
        for rank in range(size):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            self._processes.append(context.Process(target=_serve, args=(theirs, folder, rank, size), daemon=True))
            self._processes[-1].start()
            theirs.close()
        self.is_in_step = True

    def run(self, function, *arguments, ranks=None):
        """Each rank's result. A rank that fails may leave the others waiting, so then the job is of no more use."""
        waiting = list(pipes := self._pipes if ranks is None else [self._pipes[rank] for rank in ranks])
        self.is_in_step = False
        results = {}
        for pipe in pipes:
            pipe.send((function, arguments))
        while waiting:
            ready = multiprocessing.connection.wait(waiting, 1.5 * PATIENCE)
            assert ready, f"ranks {[self._pipes.index(pipe) for pipe in waiting]} hang"
            for pipe in ready:
                failure, results[pipe] = pipe.recv()
                assert failure is None, f"on rank {self._pipes.index(pipe)}: {failure}"
                waiting.remove(pipe)
        self.is_in_step = True
        return [results[pipe] for pipe in pipes]

    def close(self):
        for process in self._processes:
            process.kill()  # and the nodes that it started end with it
            process.join()


class SharedJob:
    """Four ranks for many tests, which are started anew after a test that has left them out of step."""

    def __init__(self, tmp_path_factory, each_prepares):
        self._folders = tmp_path_factory
        self._each_prepares = each_prepares
        self._job = None

    def in_step(self):
        if self._job is None or not self._job.is_in_step:
            self.close()
            self._job = Job(self._folders.mktemp("ranks"), 4)
            self._job.run(self._each_prepares)
        return self._job

    def close(self):
        if self._job is not None:
            self._job.close()


def _serve(pipe, folder, rank, size):
    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo", OMP_NUM_THREADS="1")
    os.chdir(folder)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", timedelta(seconds=PATIENCE), size, rank)
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((None, function(*arguments)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))
