"""A prompt for each block of a LongLive video, from a list of them or from a list of shots."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError
from ..io.text import read_mapping, read_prompts
from ..runtime.options import MAX_BLOCKS, SamplingOptions, label, updated

OPTIONS = ("block_prompts", "shot_prompts", "shot_durations", "shots_path")


def block_prompts(options: SamplingOptions, blocks: int | None) -> tuple[str, ...] | None:
    """`blocks` is the video's length, if the request set one. The last prompt lasts until the end."""
    if options.shots_path:
        options = _with_file(options, Path(options.shots_path).expanduser())
    shots, durations, prompts = options.shot_prompts, options.shot_durations, options.block_prompts
    if shots and prompts:
        raise InputError("give either --block-prompts or --shot-prompts")
    if durations and len(durations) != len(shots or ()):
        raise InputError(f"--shot-durations has {len(durations)} values for {len(shots or ())} shot(s)")
    if shots:
        if not durations and blocks is not None and blocks < len(shots):
            raise InputError(f"{len(shots)} shots do not fit in {blocks} block(s); ask for more frames")
        each, spare = divmod(blocks or len(shots), len(shots))
        durations = durations or tuple(each + (number < spare) for number in range(len(shots)))
        if sum(durations) > MAX_BLOCKS:
            raise InputError(f"the shots last {sum(durations):,} blocks; the limit is {MAX_BLOCKS:,}")
        prompts = tuple(
            options.scene_cut_prefix + shot if number and not block else shot
            for number, (shot, duration) in enumerate(zip(shots, durations, strict=True))
            for block in range(duration)
        )
    if prompts and blocks is not None and len(prompts) > blocks:
        raise InputError(f"there are prompts for {len(prompts)} blocks, and --num-frames makes {blocks}; leave it out")
    return prompts or None


def lasting(prompts: Sequence[str], options: SamplingOptions) -> list[str]:
    """Ending in one that can last. Only a shot's first block is told that the scene changes."""
    bare = prompts[-1].removeprefix(options.scene_cut_prefix) if prompts else ""
    return [*prompts, bare] if bare and bare != prompts[-1] else [*prompts]


def _with_file(options: SamplingOptions, path: Path) -> SamplingOptions:
    for name in OPTIONS[:3]:
        if getattr(options, name):
            raise InputError(f"give either --shots-path or {label(name)}")
    if path.suffix.lower() not in (".json", ".yaml", ".yml"):
        return updated(options, {"block_prompts": read_prompts(path)})
    content = read_mapping(path)
    if not any(content.values()) or content.keys() - set(OPTIONS[:3]):
        raise InputError(f"{path} must hold block_prompts, or shot_prompts with or without shot_durations")
    return updated(options, content)
