"""The components that a pipeline's index lists. Their classes come from the installed libraries, never from a file."""

import functools
import re
from pathlib import Path
from typing import Any

import accelerate
import diffusers
import diffusers.guiders
import torch
import transformers

from ...errors import InputError, MissingPackageError, listed
from ...io.checkpoint import Checkpoint
from ...io.text import read_mapping
from .messages import refusing, without_deprecations

NO_CODE = "code from a checkpoint is never run"
_NETWORKS = (diffusers.ModelMixin, transformers.PreTrainedModel)
_SMALL = (
    diffusers.SchedulerMixin,
    diffusers.guiders.BaseGuidance,
    transformers.PreTrainedTokenizerBase,
    transformers.ProcessorMixin,
    transformers.ImageProcessingMixin,
    transformers.FeatureExtractionMixin,
)
_AUTOMATIC = re.compile(r"Auto(Model\w*|Tokenizer|Processor|ImageProcessor)")
_RENAMED = {"CLIPFeatureExtractor": "CLIPImageProcessor"}


def library_class(library: Any, name: Any) -> type | None:
    """None if it is not installed."""
    if not all(isinstance(word, str) and re.fullmatch(r"[A-Za-z]\w*", word) for word in (library, name)):
        return None
    homes = {"diffusers": diffusers, "transformers": transformers}
    home = homes.get(library) or getattr(diffusers.pipelines, library, None)
    # Classes move from a pipeline's module to the top between releases.
    found = home and (getattr(home, _RENAMED.get(name, name), None) or getattr(diffusers, name, None))
    if not isinstance(found, type):
        return None
    if "dummy" in found.__module__ or type(found).__name__ == "DummyObject":
        raise MissingPackageError(f"{name} needs packages that are not all installed: {listed(found._backends)}")  # type: ignore[attr-defined]
    return found


def is_entry(value: Any) -> bool:
    """[library, class], and in a modular index also where it is."""
    return isinstance(value, list) and len(value) in (2, 3) and all(isinstance(word, str | None) for word in value[:2])


def parts_of(checkpoint: Checkpoint, index: dict[str, Any], names: list[str]) -> dict[str, "Part"]:
    """Those of them that the checkpoint has."""
    parts = {}
    for name in filter(lambda name: is_entry(index.get(name)), names):
        library, kind, *rest = index[name]
        place = rest[0] if rest and isinstance(rest[0], dict) else {}
        if library is None and (place.get("pretrained_model_name_or_path") or place.get("repo")):
            library, kind = place.get("type_hint") or (None, None)
        if library is not None:
            parts[name] = Part(checkpoint, name, library, kind, place)
    return parts


class Part:
    def __init__(self, checkpoint: Checkpoint, name: str, library: Any, kind: Any, place: dict[str, Any]) -> None:
        self._label = f"the {name} of {checkpoint.source}"
        found: Any = library_class(library, kind)
        if not (found and (issubclass(found, (*_NETWORKS, *_SMALL)) or _AUTOMATIC.fullmatch(kind))):
            raise InputError(
                f"{self._label} is {library}.{kind}, which is no component of diffusers {diffusers.__version__} "
                f"or transformers {transformers.__version__}; {NO_CODE}"
            )
        self._kind = found
        self._home = checkpoint
        self._place = place
        self._inside = str(place.get("subfolder") or "") if place else name
        if self._inside and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", self._inside):
            raise InputError(f"{self._label} is in {self._inside!r}, which is not a folder's name")
        self.is_network = issubclass(found, _NETWORKS) or kind.startswith("AutoModel")

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint:
        """A modular index names where each part came from, which is only needed if it has not been copied here."""
        elsewhere = self._place.get("pretrained_model_name_or_path") or self._place.get("repo")
        if not elsewhere or (self._inside and self._home.has_folder(self._inside)):
            return self._home
        return Checkpoint(str(elsewhere), self._place.get("revision"))

    @functools.cached_property
    def _network(self) -> tuple[Any, Path]:
        """Its class and folder."""
        config = self._checkpoint.config(self._inside)
        folder = self._checkpoint.folder / self._inside
        if outside := _outside_reference(config) or ((folder / "adapter_config.json").exists() and "an adapter"):
            raise InputError(f"{self._label} would load {outside} from elsewhere; {NO_CODE}")
        if issubclass(self._kind, _NETWORKS):
            return self._kind, folder
        name = config.get("_class_name") or next(iter(config.get("architectures") or ()), None)
        kind = library_class(self._kind.__module__.partition(".")[0], name)
        if not (kind and issubclass(kind, _NETWORKS)):
            raise InputError(f"{self._label} is a {name}, which is not installed; {NO_CODE}")
        return kind, folder

    def empty(self) -> Any:
        """A network without its weights, or any other part whole."""
        if not self.is_network:
            return self._small()
        kind, folder = self._network
        with refusing(f"{self._label} cannot be built"), without_deprecations():
            if issubclass(kind, transformers.PreTrainedModel):
                with torch.device("meta"):
                    return kind(kind.config_class.from_pretrained(folder))
            with accelerate.init_empty_weights():
                return kind.from_config(kind.load_config(folder))

    def fetch(self) -> dict[str, Any]:
        """Downloads its weights, and returns the arguments that select them."""
        if not self.is_network:
            return {}
        self._checkpoint.download(str(Path(self._inside, "generation_config.json").as_posix()))
        variant, _ = self._checkpoint.weights(self._inside)
        # The library follows the index that it prefers, which need not be the one that was chosen.
        indexes = (self._checkpoint.folder / self._inside).glob("*.safetensors*.index*.json")
        shards = {str(name) for index in indexes for name in read_mapping(index).get("weight_map", {}).values()}
        if pickles := [name for name in shards if not name.endswith(".safetensors")]:
            raise InputError(f"{self._label} has its weights in {listed(pickles)}; only safetensors are read")
        return {"variant": variant or None, "use_safetensors": True}

    def load(self, dtype: torch.dtype, selection: dict[str, Any]) -> Any:
        if not self.is_network:
            return self._small()
        kind, folder = self._network
        is_encoder = issubclass(kind, transformers.PreTrainedModel)
        options = {"dtype": dtype, "trust_remote_code": False} if is_encoder else {"torch_dtype": dtype}
        with refusing(f"{self._label} cannot be loaded"), without_deprecations():
            network, found = kind.from_pretrained(folder, **selection, **options, output_loading_info=True)
        if found["missing_keys"]:  # The libraries would leave them random.
            raise InputError(f"{self._label} lacks the tensors {listed(found['missing_keys'])}")
        return network.requires_grad_(False)

    def _small(self) -> Any:
        folder = self._checkpoint.whole_folder(self._inside)
        kind = self._kind
        options: dict[str, Any] = {"trust_remote_code": False} if kind.__module__.startswith("transformers") else {}
        if _lacks_its_video_part(kind):
            kind = _unchecked(kind)
            options["video_processor"] = _NoVideos()
        with refusing(f"{self._label} cannot be loaded"):
            return kind.from_pretrained(folder, **options)


def _outside_reference(config: Any) -> str | None:
    """transformers lets a config name kernels on the Hub, and a file of weights in any format."""
    for key, value in config.items() if isinstance(config, dict) else ():
        if key == "transformers_weights" or (key.endswith("_implementation") and "/" in str(value)):
            return str(value)
        if found := _outside_reference(value):
            return found
    return None


class _NoVideos(dict):
    """A processor writes its parts out as JSON."""

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        raise MissingPackageError("transformers needs torchvision to read a video; pip install torchvision")


def _lacks_its_video_part(kind: Any) -> bool:
    """A vision-language processor insists on one, which needs torchvision. Prompts and pictures never reach it."""
    has_one = issubclass(kind, transformers.ProcessorMixin) and "video_processor" in kind.get_attributes()
    return has_one and not transformers.utils.is_torchvision_available()


def _unchecked(kind: Any) -> Any:
    """The same processor, which takes its parts as they come."""
    return type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
