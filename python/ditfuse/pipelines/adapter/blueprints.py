"""How each of diffusers' two kinds of pipeline is put together and called: the standard, and the modular."""

import copy
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import diffusers

from ...errors import InputError, listed
from ...io.checkpoint import Checkpoint
from .parts import NO_CODE, is_entry, library_class

# Other video pipelines need other weights to start from a picture.
_ALSO_FROM_A_PICTURE = ("LTXPipeline", "LTX2Pipeline")
# Such classes give their pictures a default of None, and fail on it.
_NEEDED_BY = {"image": "Img2Img|ImageToVideo|Inpaint|Fill", "mask_image": "Inpaint|Fill"}
_RESULTS = ("images", "frames", "videos", "video", "audio", "sound", "sampling_rate")


class Task(NamedTuple):
    """What runs for one choice of inputs, such as image to image."""

    kind: type
    defaults: dict[str, Any]  # of every argument that it reads
    required: list[str]
    parts: list[str]

    @property
    def needs_image(self) -> bool:
        """Modular blocks that are given none ask for what they would have made of it."""
        return any(name in self.required for name in ("image", "image_latents", "image_embeds"))


class Standard:
    def __init__(self, kind: Any, index: dict[str, Any]) -> None:
        self.kind = kind
        self.index = index
        settings = _parameters(kind.__init__)
        self.part_names = [name for name in settings if is_entry(index.get(name))]
        self._settings = {name: index[name] for name in settings if name in index and name not in self.part_names}
        needed = {name for name, default in settings.items() if default is inspect.Parameter.empty}
        if absent := needed - index.keys() - {*kind._optional_components}:
            raise InputError(f"a {kind.__name__} needs {listed(absent)}, which model_index.json does not list")
        arguments = _parameters(kind.__call__)
        self.makes_video = any(name in arguments for name in ("num_frames", "num_videos_per_prompt", "video_length"))
        self.makes_pixels = "height" in arguments or "image" in arguments

    def task(self, arguments: Mapping[str, Any]) -> Task:
        """A class that differs only in its task takes over, if this one has no use for the pictures."""
        name = self.kind.__name__
        ending = "Inpaint" if "mask_image" in arguments else "Img2Img"
        if name in _ALSO_FROM_A_PICTURE:
            ending = "ImageToVideo"
        kind = self.kind
        if (arguments.keys() & {"image", "mask_image"}) - _parameters(kind.__call__).keys():
            stem = name.removesuffix("Pipeline").removesuffix("Img2Img")
            kind = getattr(diffusers, f"{stem}{ending}Pipeline", kind)
        parameters = _parameters(kind.__call__)
        required = [name for name, default in parameters.items() if default is inspect.Parameter.empty]
        required += [name for name in parameters if name in _NEEDED_BY and re.search(_NEEDED_BY[name], kind.__name__)]
        enhances = arguments.get("enable_prompt_enhancement", parameters.get("enable_prompt_enhancement", True))
        parts = [name for name in self.part_names if name != "prompt_enhancer" or enhances]
        return Task(kind, parameters | dict.fromkeys(required), required, parts)

    def build(self, kind: type, parts: Mapping[str, Any], progress_bar: Callable[..., Any] | None = None) -> Any:
        given = {**self._settings, **parts}
        parameters = _parameters(kind.__init__)  # type: ignore[misc]
        absent = {name: None for name, default in parameters.items() if default is inspect.Parameter.empty}
        pipe = kind(**absent | {name: given[name] for name in parameters if name in given})
        if progress_bar:
            pipe.progress_bar = progress_bar
        return pipe

    def call(self, pipe: Any, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        return pipe(**arguments)


class Modular:
    def __init__(self, kind: Any, index: dict[str, Any]) -> None:
        self.kind = kind
        self.index = index
        name = index.get("_blocks_class_name")
        # A pipeline that was saved after its blocks were rearranged names their base class.
        if name in (None, "SequentialPipelineBlocks"):
            name = kind.default_blocks_name
        blocks = library_class("diffusers", name)
        if not (blocks and issubclass(blocks, diffusers.ModularPipelineBlocks)):
            raise InputError(f"diffusers {diffusers.__version__} has no blocks named {name}; {NO_CODE}")
        self._blocks: Any = blocks()
        self.part_names = [spec.name for spec in self._blocks.expected_components]
        self._settings = {spec.name: index[spec.name] for spec in self._blocks.expected_configs if spec.name in index}
        results = [output.name for output in self._blocks.outputs]
        self.makes_video = "videos" in results
        self.makes_pixels = self.makes_video or "images" in results

    def task(self, arguments: Mapping[str, Any]) -> Task:
        blocks = self._blocks.get_execution_blocks(**arguments)
        inputs = [given for given in blocks.inputs if given.name]
        required = [given.name for given in inputs if given.required and given.default is None]
        parts = [spec.name for spec in blocks.expected_components]
        return Task(self.kind, {given.name: given.default for given in inputs}, required, parts)

    def build(self, kind: type, parts: Mapping[str, Any], progress_bar: Callable[..., Any] | None = None) -> Any:
        blocks = copy.deepcopy(self._blocks)
        waiting = [blocks] if progress_bar else []
        while waiting:
            block = waiting.pop()
            block.progress_bar = progress_bar
            waiting += block.sub_blocks.values()
        pipe = kind(blocks=blocks)
        pipe.update_components(**parts, **self._settings)
        return pipe

    def call(self, pipe: Any, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        return pipe(**arguments, output=list(_RESULTS))


def blueprint_of(checkpoint: Checkpoint) -> Standard | Modular:
    """A repository may have both indexes, and then the standard pipeline is taken."""
    names = []
    for index in filter(None, (checkpoint.index, checkpoint.modular_index)):
        names.append(index.get("_class_name"))
        kind = library_class("diffusers", names[-1])
        if kind and issubclass(kind, diffusers.DiffusionPipeline) and kind is not diffusers.DiffusionPipeline:
            return Standard(kind, index)
        if kind and issubclass(kind, diffusers.ModularPipeline):
            return Modular(kind, checkpoint.modular_index or index)
    if not names:
        raise InputError(f"{checkpoint.source} has no model_index.json, so --backend diffusers cannot load it")
    raise InputError(
        f"{checkpoint.source} is a {names[0]}, which diffusers {diffusers.__version__} does not have; "
        f"a later release may, and {NO_CODE}"
    )


def _parameters(method: Callable[..., Any]) -> dict[str, Any]:
    """Their defaults. What a **kwargs would swallow does not count."""
    _, *parameters = inspect.signature(method).parameters.values()
    return {p.name: p.default for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
