"""LoRAs on a diffusers pipeline, through its own loader."""

import importlib.util
from pathlib import Path
from typing import Any

from ...errors import InputError, MissingPackageError
from ...io.tensors import read_headers
from ...runtime.loras import Selection
from .messages import refusing, warnings_to


def check(pipe: Any, selection: Selection) -> None:
    """All that can be told without the weights."""
    for choice, file in selection:
        if not hasattr(pipe, "load_lora_weights"):
            raise InputError(f"lora_path (--lora-path) is not supported by diffusers' {type(pipe).__name__}")
        if choice.target != "all" or choice.alpha is not None:
            raise InputError(
                "--lora-target and --lora-alpha cannot be used with a pipeline that runs through diffusers"
            )
        if file.suffix != ".safetensors":
            raise InputError(f"{choice.path} is not a .safetensors file, which is all that diffusers is given")
        if not importlib.util.find_spec("peft"):
            raise MissingPackageError("diffusers needs peft to load a LoRA; pip install peft")
        read_headers([file])


class Adapters:
    """Those that are in the networks now."""

    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe
        self._selection: Selection = ()

    def activate(self, selection: Selection) -> None:
        """After a failure there are none. A file that is chosen anew is read anew, since it may have changed."""
        if selection is self._selection or not (selection or self._selection):
            return
        self._clear()
        try:
            with warnings_to():
                for number, (choice, file) in enumerate(selection):
                    self._load(f"lora_{number}", choice.path, file)
                if selection:
                    names = [f"lora_{number}" for number in range(len(selection))]
                    self._pipe.set_adapters(names, [choice.scale for choice, _ in selection])
        except BaseException:
            self._clear()
            raise
        self._selection = selection

    def _load(self, name: str, label: str, file: Path) -> None:
        with refusing(f"diffusers cannot load {label} as a LoRA"):
            self._pipe.load_lora_weights(
                str(file.parent), adapter_name=name, weight_name=file.name, use_safetensors=True
            )
        if not any(name in names for names in self._pipe.get_list_adapters().values()):
            raise InputError(f"nothing in {label} matches a layer of this model, as diffusers reads it")

    def _clear(self) -> None:
        self._selection = ()
        with warnings_to():
            self._pipe.unload_lora_weights()
