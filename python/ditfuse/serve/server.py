"""Joins the parts: HTTP is answered in a thread, and jobs run in the thread that loaded the pipeline."""

import contextlib
import socket
import threading
import time
import warnings
from collections.abc import Iterator

import uvicorn

from ..errors import DitfuseWarning, RunError, routing_notes
from ..runtime.pipeline import Pipeline
from .metrics import Metrics
from .options import ServeOptions
from .routes import Routes
from .store import Store
from .worker import Worker

LAST_WORDS_SECONDS = 2  # for clients that poll to learn why the pipeline died
DRAIN_SECONDS = 5  # for downloads to end


class Server:
    def __init__(self, pipeline: Pipeline, options: ServeOptions, store: Store, *listeners: socket.socket) -> None:
        metrics = Metrics()
        self.worker = Worker(pipeline, options.max_queue_size, metrics)
        self._listeners = list(listeners)
        app = Routes(pipeline, options, store, self.worker, metrics).app()
        config = uvicorn.Config(
            app,
            ws="none",
            lifespan="off",
            log_level="error",
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        self._http = uvicorn.Server(config)
        # The first use imports the scheduler's module, which two threads must not do at once.
        pipeline.family.scheduler(pipeline.defaults)

    def run(self) -> None:
        """Until `worker.stop`. Raises RunError if the pipeline dies."""
        with routing_notes(), self._answering():
            warnings.simplefilter("always", DitfuseWarning)
            try:
                self.worker.work()
            except RunError:
                time.sleep(LAST_WORDS_SECONDS)
                raise

    @contextlib.contextmanager
    def _answering(self) -> Iterator[None]:
        def answer() -> None:
            try:
                self._http.run(self._listeners)
            finally:
                self.worker.stop()

        thread = threading.Thread(target=answer, name="http", daemon=True)
        thread.start()
        try:
            yield
            if not thread.is_alive():
                raise RunError("the HTTP server has ended")
        finally:
            self._http.should_exit = True
            thread.join(2 * DRAIN_SECONDS)
