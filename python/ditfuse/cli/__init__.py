"""The ditfuse command. Nothing heavy is imported until the arguments have been read."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from ..errors import DitfuseWarning, InputError, RunError
from ..runtime.options import updated
from .arguments import BenchOptions, TuneOptions, parse_command, read_job, read_service


def main(argv: Sequence[str] | None = None) -> int:
    with warnings.catch_warnings():
        _show_our_warnings_as_notes()
        try:
            command, given = parse_command(sys.argv[1:] if argv is None else argv)
            if command == "doctor":
                from .doctor import doctor

                return doctor(**given)
            if command == "bench":
                options = updated(BenchOptions(), given)
                from .bench import bench

                return bench(options)
            if command == "tune":
                tuning = updated(TuneOptions(), given)
                from .tune import tune

                return tune(tuning)
            if command == "serve":
                from .serve import serve

                serve(read_service(given))
                return 0
            job = read_job(given)
            from .generate import generate

            generate(job)
            return 0
        except (InputError, RunError) as error:
            print(f"ditfuse: error: {error}", file=sys.stderr)
            return 2 if isinstance(error, InputError) else 1
        except BrokenPipeError:
            # Whoever read our output has gone. Without this, Python complains again as it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except KeyboardInterrupt:
            print("\nditfuse: interrupted", file=sys.stderr)
            return 130


def _show_our_warnings_as_notes() -> None:
    show_others = warnings.showwarning

    def show(message: Any, category: type[Warning], *rest: Any) -> None:
        if issubclass(category, DitfuseWarning):
            print(f"ditfuse: note: {message}", file=sys.stderr)
        else:
            show_others(message, category, *rest)

    warnings.showwarning = show  # type: ignore[assignment]
