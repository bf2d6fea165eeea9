"""The ditfuse command. Nothing heavy is imported until the arguments have been read."""

import contextlib
import os
import sys
from collections.abc import Sequence

from .._requirements import KERNELS, RUNNER, SERVER, require
from ..errors import InputError, RunError, notes_to, routing_notes
from ..options import parse_options
from ..options.reading import parse_values
from .arguments import read_generation, read_service
from .flags import COMMANDS, parse_command
from .measuring import BenchOptions, TuneOptions
from .stderr import tolerant_stderr

_PACKAGES = {"generate": RUNNER, "serve": (*RUNNER, *SERVER), "coverage": (*KERNELS, "diffusers")}


def main(argv: Sequence[str] | None = None) -> int:
    with contextlib.redirect_stderr(tolerant_stderr()), routing_notes(), notes_to(_show_note):
        try:
            command, given = parse_command(sys.argv[1:] if argv is None else argv)
            if command not in ("generate", "serve"):
                parse_values(given, COMMANDS[command].sections, given.problems)
                given.problems.raise_any()
            require(f"ditfuse {command}", _PACKAGES.get(command, KERNELS))
            if command == "doctor":
                from .doctor import doctor

                return doctor(**given)
            if command == "coverage":
                from .coverage import coverage

                return coverage(**given)
            if command == "bench":
                options = parse_options(BenchOptions(), given)
                from .bench import bench

                return bench(options)
            if command == "tune":
                tuning = parse_options(TuneOptions(), given)
                from .tune import tune

                return tune(tuning)
            if command == "serve":
                from .serve import serve

                serve(read_service(given))
                return 0
            generation = read_generation(given)
            from .generate import generate

            generate(generation)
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


def _show_note(message: str) -> None:
    print(f"ditfuse: note: {message}", file=sys.stderr)
