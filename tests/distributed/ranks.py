"""Two gloo ranks over loopback, which stay up between tests."""

import datetime
import multiprocessing
import os
import sys
import traceback

import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_PATIENCE = datetime.timedelta(seconds=600)


class Ranks:
    def __init__(self, folders):
        self._folders, self._running = folders, []

    def run(self, scenario, *args):
        """What `scenario(rank, *args)` returns on each rank. An error or a hang fails the test."""
        if not self._running:
            self._start()
        try:
            for _, pipe in self._running:
                pipe.send((scenario, args))
            return self._collect()
        except BaseException:
            self.stop()  # the other rank may be waiting in a collective
            raise

    def _start(self):
        context, store = (
            multiprocessing.get_context("spawn"),
            self._folders.mktemp("gloo") / "store",
        )
        for rank in range(2):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, store, theirs))
            process.start()
            theirs.close()
            self._running.append((process, ours))

    def _collect(self):
        results, pipes = {}, [pipe for _, pipe in self._running]
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, _PATIENCE.total_seconds())
            assert ready, "a rank hangs"
            for pipe in ready:
                failure, results[pipe] = pipe.recv()
                assert not failure, f"rank {pipes.index(pipe)} failed:\n{failure}"
        return [results[pipe] for pipe in pipes]

    def stop(self):
        while self._running:
            process, pipe = self._running.pop()
            pipe.close()
            process.kill()
            process.join()


def _serve(rank, store, pipe):
    os.environ |= {"GLOO_SOCKET_IFNAME": LOOPBACK, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), _PATIENCE, world_size=2, rank=rank)
    while True:
        scenario, args = pipe.recv()
        torch.manual_seed(0)
        torch.compiler.reset()
        try:
            pipe.send((None, scenario(rank, *args)))
        except Exception:
            pipe.send((traceback.format_exc(-6), None))
