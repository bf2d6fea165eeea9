"""Lists what the importable ditfuse offers: signatures, flags, routes. Run on a release, it writes surface.json."""

import dataclasses
import inspect
import json
import sys
import tempfile
from pathlib import Path

import ditfuse
import ditfuse.nn.functional
from ditfuse.cli.flags import help_parser
from ditfuse.serve.metrics import Metrics
from ditfuse.serve.options import ServeOptions
from ditfuse.serve.routes import Routes
from ditfuse.serve.store import Store

PIPELINE_METHODS = "generate generate_many stream decode set_lora remove_lora set_prompt close check prepare"


def _parameters(function):
    """Each one's name, kind and default."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # An exception that has no constructor of its own.
        return []
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]


def signatures():
    found = {}
    for module in (ditfuse, ditfuse.ops, ditfuse.nn, ditfuse.nn.functional):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        for name in getattr(module, "__all__", [name for name in own if name[0] != "_"]):
            value = getattr(module, name)
            path = f"{module.__name__}.{name}"
            if value is ditfuse.Pipeline:  # Only `load` makes one.
                found |= {f"{path}.{m}": _parameters(getattr(value, m)) for m in PIPELINE_METHODS.split()}
                continue
            found[path] = _parameters(value) if callable(value) else []
            for base in getattr(value, "__mro__", ()):
                if base.__module__.startswith("ditfuse"):
                    methods = [m for m in vars(base) if m[0] != "_" and inspect.isfunction(getattr(value, m))]
                    found |= {f"{path}.{m}": _parameters(getattr(value, m)) for m in methods}
    return found


def flags():
    (commands,) = (action.choices for action in help_parser()._actions if action.choices)
    return {
        name: sorted(
            flag for action in parser._actions if action.help != "==SUPPRESS==" for flag in action.option_strings
        )
        for name, parser in commands.items()
    }


def routes():
    with tempfile.TemporaryDirectory() as folder, ditfuse.load("demo", device="cpu") as pipeline:
        store = Store(Path(folder), 2**20, 10)
        options = dataclasses.replace(ServeOptions(), webui=True)
        app = Routes(pipeline, options, store, None, Metrics()).app()._app
        store.close()
    described = {f"{method.upper()} {path}" for path, methods in app.openapi()["paths"].items() for method in methods}
    return sorted(described | {f"GET {r.path}" for r in app.routes if type(r).__name__ == "Route"})


if __name__ == "__main__":
    surface = {"signatures": signatures(), "flags": flags(), "routes": {"serve": routes()}}
    groups = (",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in group.items()) for group in surface.values())
    listed = ",\n".join(f' "{name}": {{\n{lines}\n }}' for name, lines in zip(surface, groups, strict=True))
    Path(sys.argv[1]).write_text(f"{{\n{listed}\n}}\n")
