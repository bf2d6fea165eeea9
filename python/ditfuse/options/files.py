"""The options of the front ends that read prompts from files and write outputs to them."""

from dataclasses import dataclass
from pathlib import Path

from .fields import option
from .parsers import boolean, choice, nonblank, number, path, several

QUALITIES = {"default": None, "maximum": 100, "high": 90, "medium": 55, "low": 35}
SIZES = {"720p": (1280, 720), "1080p": (1920, 1080), "2k": (2560, 1440), "4k": (3840, 2160)}


@dataclass(frozen=True)
class SourceOptions:
    """Model"""

    model_path: str | None = option(nonblank, "a pipeline folder, a Hub id, or demo (default: --transformer-path's)")
    config: Path | None = option(path, "a JSON or YAML file of these options; flags override it")


@dataclass(frozen=True)
class InputOptions:
    """Input"""

    prompt: tuple[str, ...] | None = option(several(nonblank), "what to make; several, each in quotes")
    prompt_file_path: Path | None = option(path, "a text file with one prompt on each line")
    latents_path: Path | None = option(path, "in place of a prompt: a .safetensors output, to be decoded again")


@dataclass(frozen=True)
class OutputOptions:
    """Output"""

    save_output: bool = option(boolean, "default true", True)
    output_file_path: Path | None = option(path, "ends in .mp4, .gif, .webp, .png, .jpg or .safetensors")
    output_path: Path | None = option(path, "the folder for outputs and traces (default: outputs)")
    output_file_name: str | None = option(nonblank, "a name in that folder (default: a new one made from the prompt)")
    output_quality: str = option(choice(*QUALITIES), ", ".join(QUALITIES), "default")
    output_compression: int | None = option(number(0, 100, whole=True), "quality as a number: 0 to 100 (best)")
    perf_dump_path: Path | None = option(path, "write stage times and peak memory to this JSON file")
    profile: bool = option(boolean, "write a torch.profiler trace of the first denoising steps", False)
    num_profiled_timesteps: int | None = option(number(-1, 1000, whole=True), "default 5; -1 for all")
    profile_all_stages: bool = option(boolean, "trace the whole of the first output", False)
    log_level: str = option(
        choice("info", "warning", "error"), "info (default); warning or error hide progress", "info"
    )
