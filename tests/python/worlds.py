"""Groups of real processes over loopback, each started once for many tests."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

ANSWER_SECONDS = 120


class Raised(NamedTuple):
    kind: str
    message: str
    traceback: str


class World:
    def __init__(self, size, backend="gloo"):
        self.size, self._backend, self._processes = size, backend, []

    def attempt(self, function, *arguments, **keywords):
        """What `function` returns on each rank, or `Raised`; None for a rank that has ended.

        It sees the `SPANATTN_` variables that this process has now, and so runs the kernels that the test chose.
        """
        if not self._processes:
            self._start()
        settings = {name: value for name, value in os.environ.items() if name.startswith("SPANATTN_")}
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps((function, arguments, keywords, settings)))
        return [self._answer(pipe) for pipe in self._pipes]

    def run(self, function, *arguments, **keywords):
        answers = self.attempt(function, *arguments, **keywords)
        if failures := [answer.traceback for answer in answers if isinstance(answer, Raised)]:
            self.close()  # its ranks may be out of step
            raise AssertionError("\n".join(failures))
        return answers

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes = []

    def _start(self):
        # Forked ranks share one import of torch, but could not use a GPU that the import had touched.
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        multiprocessing.set_forkserver_preload(["pytest", "torch._dynamo"])
        self._folder = tempfile.TemporaryDirectory()
        self._pipes = []
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (theirs, self._backend, f"file://{self._folder.name}/store", rank, self.size)
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def _answer(self, pipe):
        if not pipe.poll(ANSWER_SECONDS):
            self.close()
            raise TimeoutError("a rank hangs")
        try:
            return pickle.loads(pipe.recv_bytes())
        except EOFError:
            return None


def _serve(pipe, backend, store, rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    os.environ["NCCL_HOSTID"] = f"rank{rank}"  # NCCL lets ranks share a GPU only if it takes them for separate hosts
    torch.set_num_threads(1)
    dist.init_process_group(backend, store, timedelta(seconds=ANSWER_SECONDS / 2), size, rank)
    while True:
        function, arguments, keywords, settings = pickle.loads(pipe.recv_bytes())
        for name in [name for name in os.environ if name.startswith("SPANATTN_")]:
            del os.environ[name]
        os.environ.update(settings)
        try:
            answer = function(*arguments, **keywords)
        except Exception as error:
            answer = Raised(type(error).__name__, str(error), traceback.format_exc())
        pipe.send_bytes(pickle.dumps(answer))
