"""A process that a `Launcher` has started. It has a `Runner`, and answers its parent's calls."""

import os
import pickle
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..errors import DitfuseWarning, InputError, RunError, first_line, notes_to, routing_notes
from ..options import EngineOptions
from .device import choose_device
from .distributed.mesh import join
from .loras import Selection
from .output import Output
from .request import Request
from .run import Callbacks, Run
from .runner import Runner


class Stopped(Exception):
    """The parent's caller has had enough."""


class Rank:
    def __init__(self, link: Connection) -> None:
        self._link = link
        self._is_first = os.environ["RANK"] == "0"
        self._runs: dict[int, Run] = {}

    def serve(self) -> None:
        while True:
            method, *arguments = self._receive()
            if method in ("stop", "go on"):  # The call that it was meant for has ended.
                continue
            result = error = None
            try:
                # The parent has opened the model and the LoRAs too, and given those notes itself.
                with notes_to(self._note if method == "next_chunk" else lambda _: None):
                    result = getattr(self, method)(*arguments)
            except Exception as raised:
                error = self._portable(raised)
                if not getattr(raised, "ranks_in_step", False):
                    self._send("fatal", error)
                    continue
            self._send("done", result, error, self._runner.alive, self._runner.memory_plan)

    def _portable(self, error: Exception) -> Exception:
        if isinstance(error, (InputError, RunError)):
            return error
        if not getattr(error, "ranks_in_step", False) and "onnection" not in str(error):
            traceback.print_exc()
        return RunError(f"rank {os.environ['RANK']} failed: {type(error).__name__}: {first_line(error)}")

    def open(self, port: int, engine: EngineOptions, open_runner: Callable[[], Runner]) -> None:
        rank = int(os.environ["RANK"])
        store = dist.TCPStore("127.0.0.1", port, use_libuv=False)
        device = choose_device(engine.device, rank)
        join(device, engine.dist_timeout, store=store, rank=rank, world_size=int(os.environ["WORLD_SIZE"]))
        self._runner = open_runner()

    def prepare(self, request: Request | None) -> None:
        self._runner.prepare(request, lambda plan: self._send("plan", plan) if self._is_first else None)

    def set_lora(self, selection: Selection) -> None:
        self._runner.set_lora(selection)

    def peak_memory_mib(self) -> dict[str, int]:
        return self._runner.peak_memory_mib()

    def start(self, number: int, request: Request, wants_steps: bool, wants_progress: bool) -> None:
        callbacks = Callbacks(self._on_step if wants_steps else None, self._on_progress if wants_progress else None)
        self._runs[number] = Run(self._runner, request, callbacks if self._is_first else Callbacks())

    def next_chunk(self, number: int) -> Output | None:
        chunk = next(self._runs[number].chunks, None)
        return chunk if self._is_first else None

    def close_run(self, number: int) -> None:
        self._runs.pop(number).close()

    def _on_step(self, done: int, total: int, latents: Tensor) -> None:
        self._send("step", done, total, latents.cpu())
        if self._receive()[0] == "stop":
            raise Stopped

    def _on_progress(self, done: int, total: int) -> None:
        self._send("progress", done, total)
        if self._receive(waits=False)[0] == "stop":
            raise Stopped

    def _note(self, message: str) -> None:
        self._send("note", message)

    def _send(self, *message: Any) -> None:
        self._link.send_bytes(pickle.dumps(message))

    def _receive(self, waits: bool = True) -> tuple[Any, ...]:
        """The next message but for new prompts, which need no answer and are applied on the way."""
        while waits or self._link.poll():
            message = pickle.loads(self._link.recv_bytes())
            if message[0] != "set_prompt":
                return message
            if run := self._runs.get(message[1]):
                run.set_prompt(message[2])
        return ("go on",)


def _exit_with_the_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(1)


def main(descriptor: int) -> None:
    threading.Thread(target=_exit_with_the_parent, daemon=True).start()
    try:
        with routing_notes():
            warnings.simplefilter("always", DitfuseWarning)
            Rank(Connection(descriptor)).serve()
    except (EOFError, ConnectionError):
        os._exit(1)
