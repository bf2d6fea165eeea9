"""Starts the ranks as child processes, passes calls to them, and ends them all if one fails.

The caller is not a rank. It is never stuck in a collective, so it can always notice a death or an interrupt.
"""

import collections
import contextlib
import itertools
import multiprocessing.connection
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from ...errors import InputError, RunError, note
from ...options import EngineOptions

# The path is set before anything is imported, so that no file in the current folder can be.
_CODE = "import sys; sys.path[:] = sys.argv[2:]; from ditfuse.runtime.rank import main; main(int(sys.argv[1]))"
_ENDED = "the ranks have ended; load the pipeline again"


class Launcher:
    """It has a `Runner`'s methods, and calls them on every rank."""

    def __init__(self, world: int, engine: EngineOptions, open_runner: Callable[[], Any]) -> None:
        if os.name != "posix":
            raise InputError("on this system, start the ranks with torchrun")
        try:
            # Left to itself, the store would listen on every interface.
            listener = socket.create_server(("127.0.0.1", engine.master_port or 0))
        except OSError as error:
            raise InputError(f"--master-port {engine.master_port} cannot be used: {error.strerror}") from None
        port = listener.getsockname()[1]
        store = dist.TCPStore("127.0.0.1", port, None, True, master_listen_fd=listener.detach(), use_libuv=False)
        self.processes: list[subprocess.Popen[bytes]] = []
        self.memory_plan = ""
        self.posted: collections.deque[Any] = collections.deque()  # for rank 0, from any thread
        self._links: list[multiprocessing.connection.Connection] = []
        self._timeout = engine.dist_timeout
        self._has_lost_files = False
        self._is_busy = False
        self._run_numbers = itertools.count()
        self.close = weakref.finalize(self, _end, self.processes, self._links, store)
        with self._ended_on_failure():
            for rank in range(world):
                self._start_rank(rank, world)
        self.call("open", port, engine, open_runner)

    def _start_rank(self, rank: int, world: int) -> None:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        defaults = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world}
        place["OMP_NUM_THREADS"] = max(torch.get_num_threads() // world, 1)
        ours, theirs = socket.socketpair()
        for way in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):  # A rank may stop in the middle of a long message.
            ours.setsockopt(socket.SOL_SOCKET, way, struct.pack("ll", int(self._timeout), 0))
        self._links.append(multiprocessing.connection.Connection(ours.detach()))
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", _CODE, str(theirs.fileno()), *sys.path],
                stdin=subprocess.PIPE,  # A rank exits when this closes, as it does if we are killed.
                stdout=2,
                pass_fds=[theirs.fileno()],
                env={**defaults, **os.environ, **{name: str(value) for name, value in place.items()}},
                start_new_session=True,  # Ctrl-C reaches only us.
            )
        self.processes.append(process)

    @property
    def alive(self) -> bool:
        return self.close.alive and not self._has_lost_files and self._death() is None

    def prepare(self, request: Any, on_plan: Callable[[str], None] | None) -> None:
        self.call("prepare", request, listeners={"plan": on_plan})

    def set_lora(self, selection: Any) -> None:
        self.call("set_lora", selection)

    def start(self, request: Any, callbacks: Any) -> "RemoteRun":
        number = next(self._run_numbers)
        self.call("start", number, request._replace(for_every_rank=False), *map(bool, callbacks))
        return RemoteRun(self, number, {"step": callbacks.on_step, "progress": callbacks.on_progress})

    def peak_memory_mib(self) -> dict[str, int]:
        peaks = self.call("peak_memory_mib")
        return {place: max(peak[place] for peak in peaks) for place in peaks[0]}

    def call(self, method: str, *arguments: Any, listeners: Mapping[str, Any] | None = None) -> list[Any]:
        """Every rank's result. If a listener raises, the ranks stop at their next step, and stay usable."""
        if not self.close.alive:
            raise RunError(_ENDED)
        if self._is_busy:
            raise InputError("with ranks of its own, a pipeline runs one request at a time, and none in on_step")
        self._is_busy = True
        try:
            with self._ended_on_failure():
                self._send_posted()
                for rank in range(len(self._links)):
                    self._send(rank, method, *arguments)
                results, failure = self._collect({"note": note, **(listeners or {})})
        finally:
            self._is_busy = False
        if failure:
            raise failure
        return results

    def _collect(self, listeners: Mapping[str, Any]) -> tuple[list[Any], BaseException | None]:
        results: dict[int, Any] = {}
        failure = None
        while len(results) < len(self._links):
            # Work may take any time, but once one rank has finished, the others must soon follow.
            rank, kind, content = self._receive(results, self._timeout if results else None)
            if kind == "fatal":
                # A rank's death makes its partners fail too, and it is the cause that must be named.
                time.sleep(0.2)
                raise self._death() or content[0]
            if kind == "done":
                results[rank], error, is_alive, plan = content
                failure = failure or error
                self._has_lost_files |= not is_alive
                self.memory_plan = self.memory_plan if rank else plan
                continue
            try:
                if listeners.get(kind) and not failure:
                    listeners[kind](*content)
            except Exception as error:
                failure = error
            if not self.close.alive:  # The listener has closed the pipeline.
                raise failure or RunError(_ENDED)
            self._send_posted()
            if failure or kind == "step":
                self._send(0, "stop" if failure else "go on")
        return [results[rank] for rank in sorted(results)], failure

    @contextlib.contextmanager
    def _ended_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _send_posted(self) -> None:
        while self.posted:
            self._send(0, *self.posted.popleft())

    def _send(self, rank: int, *message: Any) -> None:
        try:
            # Plain pickle: multiprocessing's own would pass tensors through shared memory.
            self._links[rank].send_bytes(pickle.dumps(message))
        except OSError:
            raise self._silence(rank) from None

    def _receive(self, finished: Mapping[int, Any], timeout: float | None) -> tuple[int, str, Any]:
        ready: list[Any] = multiprocessing.connection.wait(self._links, timeout)
        if not ready:
            raise self._silence(min(set(range(len(self._links))) - finished.keys()))
        rank = self._links.index(ready[0])
        try:
            kind, *content = pickle.loads(ready[0].recv_bytes())
        except (EOFError, OSError):
            raise self._silence(rank) from None
        return rank, kind, content

    def _silence(self, rank: int) -> RunError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.processes[rank].wait(2)
        return self._death() or RunError(f"rank {rank} stopped answering; --dist-timeout is {self._timeout:g} seconds")

    def _death(self) -> RunError | None:
        for rank, process in enumerate(self.processes):
            if (code := process.poll()) is not None:
                cause = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
                return RunError(f"rank {rank} {cause}" + ", perhaps for lack of memory" * (code == -signal.SIGKILL))
        return None


class RemoteRun:
    """It stands for a `Run` on every rank."""

    def __init__(self, launcher: Launcher, number: int, listeners: Mapping[str, Any]) -> None:
        self._launcher = launcher
        self._number = number
        self.chunks = self._chunks(listeners)

    def _chunks(self, listeners: Mapping[str, Any]) -> Iterator[Any]:
        while chunk := self._launcher.call("next_chunk", self._number, listeners=listeners)[0]:
            yield chunk

    def set_prompt(self, prompt: str) -> None:
        self._launcher.posted.append(("set_prompt", self._number, prompt))

    def close(self) -> None:
        if self._launcher.close.alive:
            with contextlib.suppress(RunError):  # A rank has died, which `alive` and the next call report.
                self._launcher.call("close_run", self._number)


def _end(processes: list["subprocess.Popen[bytes]"], links: list[Any], store: Any) -> None:
    """The store is given only so that it lives, and listens, exactly as long as the ranks."""
    for process in processes:
        process.kill()  # A rank holds nothing that must be saved.
    for process in processes:
        process.communicate()
    for link in links:
        link.close()
