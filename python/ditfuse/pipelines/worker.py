"""A rank that `Team` has started: it runs the same pipeline as the others, and answers the parent's calls."""

import os
import pickle
import sys
import threading
import traceback
import warnings
from multiprocessing.connection import Connection
from typing import Any


class Stopped(Exception):
    """The parent's caller has had enough."""


class Worker:
    def __init__(self, link: Connection) -> None:
        self._link, self._rank = link, int(os.environ["RANK"])
        self._pipeline: Any = None

    def tell(self, kind: str, content: Any) -> None:
        self._link.send_bytes(pickle.dumps((kind, content)))

    def _ask(self, kind: str, content: Any) -> bool:
        self.tell(kind, content)
        goes_on, calls = pickle.loads(self._link.recv_bytes())
        for method, arguments in calls:
            getattr(self._pipeline, method)(*arguments)
        return goes_on

    def open(self, port: int, model_path: str, engine: Any) -> None:
        import torch.distributed as dist

        from ..runtime import devices
        from ..runtime.parallel import ranks
        from . import open_pipeline

        store, world = dist.TCPStore("127.0.0.1", port, use_libuv=False), int(os.environ["WORLD_SIZE"])
        device = devices.choose_device(engine.device, self._rank)
        ranks.join(device, engine.dist_timeout, store=store, rank=self._rank, world_size=world)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The parent has opened it too, and said all this.
            self._pipeline = open_pipeline(model_path, engine)

    def prepare(self, request: Any) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._pipeline.prepare(request, lambda plan: self._rank or self._ask("report", (plan,)))

    def run(self, request: Any, watched: bool) -> None:
        def on_step(done: int, total: int, latents: Any) -> None:
            if not self._ask("report", (done, total, latents.cpu())):
                raise Stopped

        chunks = self._pipeline.run(request, on_step if watched and self._rank == 0 else None)
        for chunk in chunks:
            if self._rank == 0 and not self._ask("chunk", chunk):
                chunks.close()

    def serve(self) -> None:
        from ..errors import DitfuseWarning, InputError, RunError, first_line

        show_others = warnings.showwarning

        def show(message: Any, category: type[Warning], *rest: Any) -> None:
            if issubclass(category, DitfuseWarning):
                self.tell("note", str(message))
            else:
                show_others(message, category, *rest)

        warnings.showwarning = show  # type: ignore[assignment]
        warnings.simplefilter("always", DitfuseWarning)
        while True:
            method, arguments = pickle.loads(self._link.recv_bytes())
            try:
                self.tell(
                    "done",
                    getattr(self if method in ("open", "prepare", "run") else self._pipeline, method)(*arguments),
                )
            except Exception as error:
                in_step, ours = getattr(error, "ranks_in_step", False), isinstance(error, (InputError, RunError))
                if not ours and not in_step and "onnection" not in str(error):
                    traceback.print_exc()
                reason = RunError(f"rank {self._rank} failed: {type(error).__name__}: {first_line(error)}")
                self.tell("error" if in_step else "fatal", error if ours else reason)


def _exit_with_the_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(1)


def main(descriptor: int) -> None:
    threading.Thread(target=_exit_with_the_parent, daemon=True).start()
    try:
        Worker(Connection(descriptor)).serve()
    except (EOFError, ConnectionError):
        os._exit(1)
