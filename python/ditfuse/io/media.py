"""Writes frames, sound and latents in the format that a file's ending names, with the settings that made them."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol
from xml.sax.saxutils import escape

import av
import numpy as np
import safetensors.torch
import torch
from PIL import Image, PngImagePlugin, features

from ..errors import InputError, note
from .destination import atomic_write, check_writable
from .tensors import read_headers, read_metadata

# Of the settings record and the .safetensors layout. Raise it when the meaning of a stored name changes.
FORMAT_VERSION = 1
SUFFIXES = (".mp4", ".gif", ".webp", ".png", ".jpg", ".jpeg", ".safetensors")
_LOSSY = (".mp4", ".webp", ".jpg", ".jpeg")
_STILL = (".png", ".jpg", ".jpeg")


class Media(Protocol):
    frames: np.ndarray
    fps: int
    audio: np.ndarray | None
    sample_rate: int | None
    latents: torch.Tensor | None
    settings: dict[str, Any]
    final: bool


def check_destination(path: Path, frames: int, fps: int, quality: int | None) -> None:
    """Everything that can be known to go wrong before there is anything to save."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"cannot tell the format of {path}; end its name with one of {', '.join(SUFFIXES)}")
    if suffix in _STILL and frames > 1:
        raise InputError(f"a {suffix} holds one picture, not {frames}; make 1 frame, or save as .mp4, .gif or .webp")
    if suffix == ".gif" and frames > 1 and fps > 50:
        raise InputError(f"a .gif plays at most 50 frames a second, not {fps}; save as .mp4 or .webp")
    if quality is not None and suffix not in _LOSSY:
        raise InputError(f"a {suffix} has no quality setting; only {', '.join(_LOSSY)} do")
    if quality is not None and not 0 <= quality <= 100:
        raise InputError(f"quality is {quality}; it must be from 0 to 100")
    if suffix == ".mp4" and "libx264" not in av.codecs_available:
        raise InputError("this PyAV has no H.264 encoder (libx264); install its official wheel, or save as .webp")
    if suffix == ".webp" and not features.check("webp"):
        raise InputError("this Pillow has no WebP encoder; install its official wheel, or save as .mp4")
    check_writable(path)


def save(media: Media, path: Path, quality: int | None = None) -> None:
    with writing(path, media, len(media.frames), quality) as add:
        add(media)


@contextlib.contextmanager
def writing(path: Path, first: Media, total: int, quality: int | None = None) -> Iterator[Callable[[Media], None]]:
    """Yields a function to give each chunk to, `first` included, which has the settings and all of the sound.

    An .mp4 is encoded as its `total` frames arrive. The other formats hold them until the end.
    """
    check_destination(path, total, first.fps, quality)
    suffix = path.suffix.lower()
    settings = {"format_version": FORMAT_VERSION, **first.settings}
    if suffix == ".mp4" and any(side % 2 for side in first.frames.shape[1:3]):
        raise InputError("an .mp4 needs an even width and height; save as .webp or .gif")
    with atomic_write(path) as partial:
        if suffix == ".mp4":
            with _writing_mp4(first, total, partial, settings, 50 if quality is None else quality) as add:
                yield add
            return
        chunks: list[Media] = []
        yield chunks.append
        whole: Any = SimpleNamespace(**{**vars(first), **joined(chunks)})
        settings |= chunks[-1].settings
        if suffix == ".safetensors":
            _write_tensors(whole, partial, settings)
        else:
            _write_pictures(whole, partial, suffix, settings, 75 if quality is None else quality)


class ChunkFiles(contextlib.AbstractContextManager):
    """Writes outputs as their chunks come, which may be interleaved. Leaving it discards any that are unfinished."""

    def __init__(self, path_of: Callable[[int], Path], frames: int, quality: int | None) -> None:
        self._path_of = path_of
        self._frames = frames
        self._quality = quality
        self.unfinished: dict[int, tuple[Path, contextlib.ExitStack, Callable[[Media], None]]] = {}

    def add(self, number: int, chunk: Media) -> None:
        if number not in self.unfinished:
            path = self._path_of(number)
            file = contextlib.ExitStack()
            frames = len(chunk.frames) if chunk.final else self._frames  # A diffusers pipeline may choose its own.
            self.unfinished[number] = path, file, file.enter_context(writing(path, chunk, frames, self._quality))
        self.unfinished[number][2](chunk)

    def finish(self, number: int) -> Path:
        path, file, _ = self.unfinished.pop(number)
        file.close()
        return path

    def __exit__(self, *exception: object) -> None:
        while self.unfinished:
            self.unfinished.popitem()[1][1].__exit__(GeneratorExit, GeneratorExit(), None)


def joined(chunks: Sequence[Media]) -> dict[str, Any]:
    """The frames and the latents of consecutive chunks."""
    latents = [chunk.latents for chunk in chunks if chunk.latents is not None]
    frames = np.concatenate([chunk.frames for chunk in chunks]) if len(chunks) > 1 else chunks[0].frames
    return {"frames": frames, "latents": torch.cat(latents, 2) if len(latents) > 1 else next(iter(latents), None)}


def read_latents(path: Path) -> tuple[torch.Tensor, np.ndarray | None, dict[str, Any]]:
    """And any sound, and the settings, from a .safetensors output."""
    stored = read_headers([path])
    try:
        settings = json.loads(read_metadata(path)["ditfuse"])
        version = settings.pop("format_version")
        latents = stored["latents"].read()
    except (KeyError, ValueError, AttributeError, TypeError):
        raise InputError(f"{path} is not a .safetensors file with latents that ditfuse saved") from None
    if version != FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}, and this ditfuse reads {FORMAT_VERSION}; upgrade it")
    return latents, stored["audio"].read().float().numpy() if "audio" in stored else None, settings


def _write_tensors(media: Media, file: Path, settings: dict[str, Any]) -> None:
    arrays = {"frames": media.frames, "latents": media.latents, "audio": media.audio}
    tensors = {name: torch.as_tensor(array).contiguous() for name, array in arrays.items() if array is not None}
    record = {**settings, "fps": media.fps, "sample_rate": media.sample_rate}
    file.write_bytes(safetensors.torch.save(tensors, {"ditfuse": json.dumps(record)}))


@contextlib.contextmanager
def _writing_mp4(
    media: Media, total: int, file: Path, settings: dict[str, Any], quality: int
) -> Iterator[Callable[[Media], None]]:
    with av.open(str(file.absolute()), "w", format="mp4", options={"movflags": "+faststart"}) as container:
        container.metadata["comment"] = json.dumps(settings)
        # The rate factor stops short of 0, which would select a lossless profile that browsers do not play.
        # Unless it is independent of the CPU, x264 encodes the same frames differently each time with AVX-512.
        options = {"crf": f"{36 - 0.32 * quality:.1f}", "x264-params": "cpu-independent=1"}
        video = container.add_stream("libx264", rate=media.fps, options=options)
        video.height, video.width = media.frames.shape[1:3]
        video.pix_fmt = "yuv420p"
        # Untagged, players guess the colour matrix from the picture's size. 1 is BT.709, and limited range.
        tags = video.codec_context
        tags.colorspace = tags.color_primaries = tags.color_trc = tags.color_range = 1
        if media.audio is not None:
            _mux_sound(container, media.audio, media.sample_rate, Fraction(total, media.fps))

        def add(chunk: Media) -> None:
            for pixels in _opaque(chunk.frames, ".mp4"):
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
                frame = frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
                container.mux(video.encode(frame))

        yield add
        container.mux(video.encode())


def _mux_sound(container: Any, audio: np.ndarray, rate: int | None, seconds: Fraction) -> None:
    if rate is None or len(audio) > 2:
        raise InputError("sound in an .mp4 needs a sample_rate and one or two channels")
    layout = "mono" if len(audio) == 1 else "stereo"
    stream = container.add_stream("aac", rate=rate, layout=layout)
    # Cut or padded with silence, so that it ends with the picture.
    samples = np.zeros((len(audio), round(seconds * rate)), np.float32)
    samples[:, : audio.shape[1]] = audio[:, : samples.shape[1]]
    frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout=layout)
    frame.sample_rate = rate
    frame.pts = 0
    container.mux(stream.encode(frame) + stream.encode())


def _write_pictures(media: Media, file: Path, suffix: str, settings: dict[str, Any], quality: int) -> None:
    frames = media.frames if suffix in (".png", ".webp") else _opaque(media.frames, suffix)
    first, *rest = (Image.fromarray(pixels) for pixels in frames)
    record = json.dumps(settings)
    if suffix == ".png":
        chunks = PngImagePlugin.PngInfo()
        chunks.add_text("ditfuse", record)
        first.save(file, "PNG", pnginfo=chunks)
    elif suffix in _STILL:
        if len(record) > 65000:  # All that a JPEG comment holds.
            record = json.dumps(
                {name: v[:2000] + "…" * (len(v) > 2000) if isinstance(v, str) else v for name, v in settings.items()}
            )
        first.save(file, "JPEG", quality=quality, comment=record)
    else:
        # Durations are whole ticks. Rounding each frame's end, not its length, keeps the clip's length right.
        tick = 10 if suffix == ".gif" else 1
        ends = np.rint(np.arange(len(media.frames) + 1) * 1000 / media.fps / tick).astype(int) * tick
        animation = {"save_all": True, "append_images": rest, "duration": np.diff(ends).tolist(), "loop": 0}
        if suffix == ".gif":
            first.save(file, "GIF", comment=record, **(animation if rest else {}))
        else:
            first.save(file, "WEBP", quality=quality, xmp=_xmp(record), **(animation if rest else {}))


def _opaque(frames: np.ndarray, suffix: str) -> np.ndarray:
    if frames.shape[-1] != 4:
        return frames
    alpha = frames[..., 3:] / np.float32(255)
    if alpha.min() < 0.9:  # A model leaves an opaque picture's alpha a little short of full.
        note(f"a {suffix} keeps no transparency, so the picture is put on white; .png and .webp keep it")
    return np.rint(frames[..., :3] * alpha + 255 * (1 - alpha)).astype(np.uint8)


def _xmp(description: str) -> bytes:
    return (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        '<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/">'
        f"<dc:description>{escape(description)}</dc:description></rdf:Description></rdf:RDF></x:xmpmeta>"
    ).encode()
