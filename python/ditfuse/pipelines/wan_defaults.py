"""The sampling settings that each release of Wan comes with."""

import dataclasses

from ..options import SamplingOptions

# Wan's authors publish both.
NEGATIVE_PROMPT = (
    "Bright tones, overexposed, static, blurred details, subtitles, style, works, paintings, images, static, "
    "overall gray, worst quality, low quality, JPEG compression residue, ugly, incomplete, extra fingers, "
    "poorly drawn hands, poorly drawn faces, deformed, disfigured, misshapen limbs, fused fingers, still picture, "
    "messy background, three legs, many people in the background, walking backwards"
)
CHINESE_NEGATIVE_PROMPT = "\N{FULLWIDTH COMMA}".join(
    "色调艳丽 过曝 静态 细节模糊不清 字幕 风格 作品 画作 画面 静止 整体发灰 最差质量 低质量 JPEG压缩残留 丑陋的 残缺的 "  # noqa: SIM905
    "多余的手指 画得不好的手部 画得不好的脸部 畸形的 毁容的 形态畸形的肢体 手指融合 静止不动的画面 杂乱的背景 三条腿 "
    "背景人很多 倒着走".split()
)
_NO_CUTS = "镜头切换\N{FULLWIDTH COMMA}" + CHINESE_NEGATIVE_PROMPT
DEFAULTS = {
    # negative prompt, height, width, frames, fps, steps, guidance
    "Wan2.1-T2V-1.3B": SamplingOptions(NEGATIVE_PROMPT, 480, 832, 81, 16, 50, 3.0),
    "Wan2.1-T2V-14B": SamplingOptions(NEGATIVE_PROMPT, 720, 1280, 81, 16, 50, 5.0),
    "Wan2.1-I2V-14B-480P": SamplingOptions(NEGATIVE_PROMPT, 480, 832, 81, 16, 50, 5.0),
    "Wan2.1-I2V-14B-720P": SamplingOptions(NEGATIVE_PROMPT, 720, 1280, 81, 16, 50, 5.0),
    "Wan2.1-FLF2V-14B-720P": SamplingOptions(_NO_CUTS, 720, 1280, 81, 16, 50, 5.0),
    "Wan2.2-T2V-A14B": SamplingOptions(CHINESE_NEGATIVE_PROMPT, 720, 1280, 81, 16, 40, 4.0, guidance_scale_2=3.0),
    "Wan2.2-I2V-A14B": SamplingOptions(CHINESE_NEGATIVE_PROMPT, 720, 1280, 81, 16, 40, 3.5, guidance_scale_2=3.5),
    "Wan2.2-TI2V-5B": SamplingOptions(CHINESE_NEGATIVE_PROMPT, 704, 1280, 121, 24, 50, 5.0),
    "demo": SamplingOptions("", 64, 64, 17, 16, 20, 2.0),
}
# diffusers' converter wrote this shift into most of the folders, whatever the authors use.
CONVERTERS_SHIFT = 3.0
AUTHORS_SHIFTS = {
    "Wan2.1-T2V-14B": 5.0,
    "Wan2.1-I2V-14B-480P": 3.0,
    "Wan2.1-I2V-14B-720P": 5.0,
    "Wan2.1-FLF2V-14B-720P": 16.0,
    "Wan2.2-T2V-A14B": 12.0,
    "Wan2.2-I2V-A14B": 5.0,
}


def distilled(base: SamplingOptions) -> SamplingOptions:
    """FastWan's, from those of the model that it was distilled from."""
    steps = (1000.0, 757.0, 522.0)
    if base.fps == 16:  # FastVideo has one preset for all of Wan2.1's.
        base = dataclasses.replace(base, height=480, width=832, num_frames=61)
    return dataclasses.replace(base, num_inference_steps=len(steps), guidance_scale=1.0, dmd_denoising_steps=steps)


for _base in ("Wan2.1-T2V-1.3B", "Wan2.1-T2V-14B", "Wan2.2-TI2V-5B"):
    DEFAULTS[f"Fast{_base}"] = distilled(DEFAULTS[_base])
