"""What a LongLive video is told in each block, from a list of prompts or from a list of shots."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path

from ..errors import InputError
from ..io.text import YAML_SUFFIXES, read_options, read_prompts
from ..options import MAX_BLOCKS, SamplingOptions, label, parse_options, parse_value, parsers

_LISTS = ("block_prompts", "shot_prompts", "shot_durations")


def resolve(options: SamplingOptions, blocks: int | None) -> SamplingOptions:
    """The options with any file read, and a duration for every shot. `blocks` is the video's length, if it was set."""
    if options.shots_path:
        file = parse_value("shots_path", parsers.path, options.shots_path)
        options = dataclasses.replace(_with_file(options, file), shots_path=None)
    shots = options.shot_prompts or ()
    if shots and options.block_prompts:
        raise InputError("give either --block-prompts or --shot-prompts")
    if options.shot_durations and len(options.shot_durations) != len(shots):
        raise InputError(f"--shot-durations has {len(options.shot_durations)} values for {len(shots)} shot(s)")
    if shots and not options.shot_durations:
        if blocks is not None and blocks < len(shots):
            raise InputError(f"{len(shots)} shots do not fit in {blocks} block(s); ask for more frames")
        each, spare = divmod(blocks or len(shots), len(shots))
        options = dataclasses.replace(options, shot_durations=tuple(each + (n < spare) for n in range(len(shots))))
    length = scripted_blocks(options)
    if shots and length > MAX_BLOCKS:
        raise InputError(f"the shots last {length:,} blocks; the limit is {MAX_BLOCKS:,}")
    if blocks is not None and length > blocks:
        raise InputError(f"there are prompts for {length} blocks, and --num-frames makes {blocks}; leave it out")
    return options


def scripted_blocks(options: SamplingOptions) -> int:
    return sum(options.shot_durations or ()) or len(options.block_prompts or ())


def script(options: SamplingOptions) -> Iterator[str]:
    """Each block's prompt. The last lasts until the end, and with no list there is none."""
    if prompts := options.block_prompts:
        yield from prompts[:-1]
        yield from lasting(prompts[-1], options)
    shots = list(zip(options.shot_prompts or (), options.shot_durations or (), strict=True))
    for number, (shot, duration) in enumerate(shots):
        first = options.scene_cut_prefix + shot if number else shot
        yield from itertools.chain([first], itertools.repeat(shot, duration - 1))
        if number == len(shots) - 1:
            yield from lasting(shot if duration > 1 else first, options)[1:]


def lasting(prompt: str, options: SamplingOptions) -> list[str]:
    """The prompt, and then one that can last: only a shot's first block is told that the scene changes."""
    bare = prompt.removeprefix(options.scene_cut_prefix)
    return [prompt, bare] if bare and bare != prompt else [prompt]


def _with_file(options: SamplingOptions, path: Path) -> SamplingOptions:
    for name in _LISTS:
        if getattr(options, name):
            raise InputError(f"give either --shots-path or {label(name)}")
    if path.suffix.lower() not in (".json", *YAML_SUFFIXES):
        return parse_options(options, {"block_prompts": read_prompts(path)})
    content = read_options(path)
    if not any(content.values()) or content.keys() - set(_LISTS):
        raise InputError(f"{path} must hold block_prompts, or shot_prompts with or without shot_durations")
    return parse_options(options, content)
