"""Describes, for /openapi.json, the replies about the server, its model and its LoRAs."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict


class _Whole(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Health(_Whole):
    status: str


class ServerInfo(_Whole):
    model_path: str
    served_model_name: str
    tp_size: int
    dp_size: int
    version: str


class ModelSummary(_Whole):
    model_path: str
    num_gpus: int
    task_type: str
    supported_task_types: list[str]
    dit_precision: str
    vae_precision: str
    pipeline_name: str | None
    pipeline_class: str | None


class ModelInfo(ModelSummary):
    is_generation: bool
    model_type: Literal["diffusion"]
    architectures: list[str | None]
    has_image_understanding: bool
    has_audio_understanding: bool
    output_types: list[str]
    is_image_gen: bool


class SizeRule(_Whole):
    """Valid values are first, first + step, and so on. A step of 0 allows only the first."""

    first: int
    step: int


class ModelCard(ModelSummary):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    started: float
    makes: Literal["video", "image"]
    takes_image: bool
    max_images: int
    needs_image: bool
    takes_mask: bool
    takes_strength: bool
    takes_last_frame: bool
    takes_shots: bool
    defaults: dict[str, Any]
    size_rules: dict[str, SizeRule]
    limits: dict[str, int]


class ModelList(_Whole):
    object: Literal["list"]
    data: list[ModelCard]


class ActiveLora(_Whole):
    lora_nickname: str
    lora_path: str
    strength: float
    target: str
    lora_alpha: float | None


class LoadedLora(_Whole):
    nickname: str
    path: str


class LoraList(_Whole):
    active: list[ActiveLora]
    loaded_adapters: list[LoadedLora]
    available: list[str]


class LoraChange(LoraList):
    status: Literal["ok"]
    message: str
    notes: list[str]
