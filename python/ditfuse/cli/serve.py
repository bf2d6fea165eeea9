"""ditfuse serve: the address goes to stdout once requests are taken, and a line for each job to stderr."""

import contextlib
import gc
import logging
import signal
import sys

from ..errors import InputError, note
from ..serve.listening import listen_all, url
from .arguments import Service
from .stderr import hub_log_level

log = logging.getLogger("ditfuse.serve")


def serve(service: Service) -> None:
    """Whatever can be refused is refused before torch is imported."""
    options = service.options
    if options.lora_dir and not options.lora_dir.is_dir():
        raise InputError(f"--lora-dir {options.lora_dir} is not a folder")
    for message in service.notes if options.log_level != "error" else ():
        note(message)
    for listener in listen_all(options):
        listener.close()  # While the model loads, clients are turned away instead of being kept waiting.
    log.addHandler(logging.StreamHandler())
    log.setLevel(options.log_level.upper())
    log.propagate = False
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        _load_and_serve(service)
    finally:
        gc.unfreeze()  # At exit, Triton's bindings report whatever was never collected.


def _load_and_serve(service: Service) -> None:
    from ..pipelines import open_pipeline
    from ..runtime.distributed.mesh import launched
    from ..runtime.warmup import warm_up, warmup_requests
    from ..serve.defaults import Defaults
    from ..serve.server import Server
    from ..serve.store import Store
    from .first_tuning import tune_if_untuned

    if launched():
        raise InputError("the server starts its own ranks; run it without torchrun, and give --num-gpus")
    options = service.options
    with (
        hub_log_level(options.log_level),
        open_pipeline(service.model_path, service.engine) as pipeline,
        contextlib.closing(Store(options.output_path, options.max_disk, options.max_stored_jobs)) as store,
    ):
        Defaults(pipeline, options)  # Those that the model cannot take are refused before its weights load.
        # A full collection stops every thread while it walks the libraries' objects. Weights come later, and stay in.
        gc.freeze()
        if warmups := warmup_requests(pipeline):
            tune_if_untuned(pipeline, warmups[0], log)  # Before the weights take the card's memory.
        pipeline.prepare(on_plan=lambda plan: log.info("memory plan for %s", plan))
        if warmups:
            log.info("warming up")
            warm_up(pipeline, warmups)
        listeners = listen_all(options)
        server = Server(pipeline, options, store, *listeners)

        def stop(*_: object) -> None:
            server.worker.stop()
            for number in (signal.SIGTERM, signal.SIGINT):  # A second signal does not wait for the step to end.
                signal.signal(number, signal.default_int_handler)

        signal.signal(signal.SIGTERM, stop)
        signal.signal(signal.SIGINT, stop)
        log.info("%s on %s; jobs are kept in %s", pipeline.model_id, pipeline.device, options.output_path)
        for extra in listeners[1:]:
            log.info("the page is also at %s", url(extra))
        print(url(listeners[0]), flush=True)
        server.run()
