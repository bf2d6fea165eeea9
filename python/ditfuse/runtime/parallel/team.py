"""Starts the ranks as child processes, passes calls to them, and ends them all if one fails.

The caller is not a rank. It is never stuck in a collective, so it can always notice a death or an interrupt.
"""

import collections
import contextlib
import multiprocessing.connection
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from ...errors import DitfuseWarning, InputError, RunError

_WORKER = "ditfuse.pipelines.worker"


class Team:
    def __init__(self, world: int, port: int | None, opening: tuple[Any, ...]) -> None:
        """Each rank makes its pipeline from `opening`."""
        if os.name != "posix":
            raise InputError("on this system, start the ranks with torchrun")
        try:
            # Left to itself, the store would listen on every interface.
            listener = socket.create_server(("127.0.0.1", port or 0))
        except OSError as error:
            raise InputError(f"--master-port {port} cannot be used: {error.strerror}") from None
        port = listener.getsockname()[1]
        store = dist.TCPStore("127.0.0.1", port, None, True, master_listen_fd=listener.detach(), use_libuv=False)
        self._links: list[multiprocessing.connection.Connection] = []
        self.processes: list[subprocess.Popen[bytes]] = []
        self.close = weakref.finalize(self, _end, self.processes, self._links, store)
        self._busy = False
        self.posted: collections.deque[Any] = collections.deque()  # calls for rank 0, sent with our next word
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        defaults = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        threads = max(torch.get_num_threads() // world, 1)
        with self._ended_on_failure():
            for rank in range(world):
                ours, theirs = multiprocessing.connection.Pipe()
                place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world}
                place["OMP_NUM_THREADS"] = threads
                # The path is set before anything is imported, so that no file in the current folder can be.
                code = f"import sys; sys.path[:] = sys.argv[2:]; from {_WORKER} import main; main(int(sys.argv[1]))"
                with theirs:
                    self.processes.append(
                        subprocess.Popen(
                            [sys.executable, "-c", code, str(theirs.fileno()), *sys.path],
                            stdin=subprocess.PIPE,  # A rank exits when this closes, as it does if we are killed.
                            stdout=2,
                            pass_fds=[theirs.fileno()],
                            env={**defaults, **os.environ, **{name: str(value) for name, value in place.items()}},
                            start_new_session=True,  # Ctrl-C reaches only us.
                        )
                    )
                self._links.append(ours)
        self.call("open", port, *opening)

    @property
    def alive(self) -> bool:
        return self.close.alive and all(process.poll() is None for process in self.processes)

    @contextlib.contextmanager
    def _ended_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *arguments: Any, on_report: Callable[..., None] | None = None) -> list[Any]:
        """Every rank's result."""
        results: list[Any] = []
        for _ in self._converse((method, arguments), on_report, results):
            raise AssertionError("only `run` yields")
        return results

    def run(self, request: Any, on_step: Callable[..., None] | None) -> Iterator[Any]:
        self.posted.clear()
        return self._converse(("run", (request, on_step is not None)), on_step, [])

    def _converse(self, command: Any, on_report: Callable[..., None] | None, results: list[Any]) -> Iterator[Any]:
        """Rank 0 waits for our word after each report and chunk, so a caller that stops leaves the ranks usable."""
        if not self.close.alive:
            raise RunError("the ranks have ended; load the pipeline again")
        if self._busy:
            raise InputError("a pipeline runs one request at a time; finish or close its stream first")
        self._busy, waiting = True, set(range(len(self._links)))
        failure: BaseException | None = None
        try:
            with self._ended_on_failure():
                for rank in waiting:
                    self._send(rank, command)
                while waiting:
                    rank, (kind, content) = self._receive()
                    if kind in ("report", "chunk"):
                        try:
                            if kind == "chunk":
                                yield content
                            elif on_report:
                                on_report(*content)
                        except (Exception, GeneratorExit) as error:
                            failure = error
                        if not self.close.alive:  # The caller has closed the pipeline meanwhile.
                            raise failure or RunError("the ranks have ended; load the pipeline again")
                        self._send(rank, (failure is None, [self.posted.popleft() for _ in range(len(self.posted))]))
                    elif kind == "note":
                        warnings.warn(content, DitfuseWarning, 2)
                    elif kind == "fatal":
                        # A rank's death makes its partners fail too, and it is the cause that must be named.
                        time.sleep(0.2)
                        raise self._death() or content
                    else:
                        waiting.remove(rank)
                        if kind == "done":
                            results.append(content)
                        failure = failure or (content if kind == "error" else None)
        finally:
            self._busy = False
        if failure:
            raise failure

    def _send(self, rank: int, message: Any) -> None:
        with contextlib.suppress(OSError):  # The next read says why.
            # Plain pickle: multiprocessing's own would pass tensors through shared memory.
            self._links[rank].send_bytes(pickle.dumps(message))

    def _receive(self) -> tuple[int, Any]:
        link: Any = multiprocessing.connection.wait(self._links)[0]
        rank = self._links.index(link)
        try:
            return rank, pickle.loads(link.recv_bytes())
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.processes[rank].wait(2)
            raise self._death() or RunError(f"rank {rank} stopped answering") from None

    def _death(self) -> RunError | None:
        for rank, process in enumerate(self.processes):
            if (code := process.poll()) is not None:
                cause = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
                return RunError(f"rank {rank} {cause}" + ", perhaps for lack of memory" * (code == -signal.SIGKILL))
        return None


def _end(processes: list["subprocess.Popen[bytes]"], links: list[Any], store: Any) -> None:
    """The store is given only so that it lives, and listens, exactly as long as the ranks."""
    for process in processes:
        process.kill()  # A rank holds nothing that must be saved.
    for process in processes:
        process.communicate()
    for link in links:
        link.close()
