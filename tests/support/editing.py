"""diffusers' pipelines that take images, called with our options."""

import contextlib
import functools
import math
from unittest import mock

import diffusers
import numpy as np
import transformers
from diffusers.pipelines.flux import pipeline_flux_kontext, pipeline_flux_kontext_inpaint
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit, pipeline_qwenimage_edit_inpaint
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus as plus
from PIL import Image

VISION_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
# For each folder's class: the one that takes a strength, and the one that takes a mask.
_REDRAWING = {
    "QwenImagePipeline": ("QwenImageImg2ImgPipeline", "QwenImageInpaintPipeline"),
    "ZImagePipeline": ("ZImageImg2ImgPipeline", "ZImageInpaintPipeline"),
    "FluxPipeline": ("FluxImg2ImgPipeline", "FluxInpaintPipeline"),
    "QwenImageEditPipeline": (None, "QwenImageEditInpaintPipeline"),
    "FluxKontextPipeline": (None, "FluxKontextInpaintPipeline"),
    "Flux2KleinPipeline": (None, "Flux2KleinInpaintPipeline"),
}


def photo(width, height, seed=1):
    """Smooth, so that scaling it keeps some detail."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 6 + 1, width // 6 + 1, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def blot(width, height):
    """A white ellipse, off the centre, with a soft edge."""
    rows, columns = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    return Image.fromarray((255 * (2 - 4.5 * np.hypot(rows - 0.4, columns - 0.65)).clip(0, 1)).astype(np.uint8))


def qwen_processor(tokenizer):
    # Its check of the video processor, which we leave out, needs torchvision.
    with mock.patch.object(transformers.Qwen2VLProcessor, "check_argument_for_proper_class"):
        return transformers.Qwen2VLProcessor(transformers.Qwen2VLImageProcessorPil(), tokenizer, None)


def with_image_positions(encoder):
    """diffusers does not pass on which tokens are an image's, and then recent transformers places them as text."""

    def add_token_types(_, arguments, keywords):
        return arguments, keywords | {
            "mm_token_type_ids": (keywords["input_ids"] == encoder.config.image_token_id).int()
        }

    encoder.register_forward_pre_hook(add_token_types, with_kwargs=True)


def class_and_arguments(kind, image_path, strength=None, mask_path=None):
    if strength is None and mask_path is None:
        return kind, {"image": image_path}
    image, *others = image_path if isinstance(image_path, list) else [image_path]
    arguments = {"image": image} | ({"image_reference": others[0]} if others else {})
    arguments |= {} if strength is None else {"strength": strength}
    plain, masked = _REDRAWING[kind]
    if plain and mask_path is None:
        return plain, arguments
    return masked, arguments | {"mask_image": mask_path or Image.new("L", image.size, 255)}


@contextlib.contextmanager
def references_of(area, image):
    """diffusers has no argument for their area. Its own function gives the sizes."""
    if area is None:
        yield
        return
    with contextlib.ExitStack() as patches:
        for module in (pipeline_flux_kontext, pipeline_flux_kontext_inpaint):
            first = image[0] if isinstance(image, list) else image
            sizes = [plus.calculate_dimensions(area, first.width / first.height)]
            patches.enter_context(mock.patch.object(module, "PREFERRED_KONTEXT_RESOLUTIONS", sizes))
        for module in (pipeline_qwenimage_edit, pipeline_qwenimage_edit_inpaint, plus):
            smaller = functools.partial(_at_most, module.calculate_dimensions, area)
            patches.enter_context(mock.patch.object(module, "calculate_dimensions", smaller))
        yield


def _at_most(calculate, most, area, ratio):
    return calculate(min(area, most), ratio)


def keeping_its_size(pipeline, options):
    """Kontext's would scale the output to a megapixel."""
    is_kontext = isinstance(pipeline, (diffusers.FluxKontextPipeline, diffusers.FluxKontextInpaintPipeline))
    return {"max_area": math.prod(options[side] for side in ("width", "height"))} if is_kontext else {}
