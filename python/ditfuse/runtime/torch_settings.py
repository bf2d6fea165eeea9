"""Holds torch's global settings at fixed values while ditfuse computes, and gives the caller's back afterwards."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch


class Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], None]
    usual: Any
    exact: Any  # while a pipeline runs in fp32


def _attribute(owner: Any, name: str, usual: Any, exact: Any = None) -> Setting:
    exact = usual if exact is None else exact
    return Setting(lambda: getattr(owner, name), lambda value: setattr(owner, name, value), usual, exact)


_backends: Any = torch.backends
# torch has an older and a newer switch for each precision, and reading the older raises if they disagree. The older
# come first because they set both.
_SETTINGS = [
    Setting(torch.get_default_dtype, torch.set_default_dtype, torch.float32, torch.float32),
    Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest", "highest"),
    _attribute(_backends.cudnn, "allow_tf32", True, False),
    _attribute(_backends.cudnn.conv, "fp32_precision", "tf32", "ieee"),
    _attribute(_backends.cudnn.rnn, "fp32_precision", "tf32", "ieee"),
    _attribute(_backends.cuda.matmul, "fp32_precision", "ieee"),
    _attribute(_backends.mkldnn.matmul, "fp32_precision", "ieee"),
    _attribute(_backends.mkldnn.conv, "fp32_precision", "ieee"),
    _attribute(_backends.mkldnn, "enabled", True),
    _attribute(_backends.cudnn, "enabled", True),
    _attribute(_backends.cudnn, "benchmark", False),
    _attribute(_backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", True),
    _attribute(_backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", True),
    _attribute(_backends.cuda.matmul, "allow_fp16_accumulation", False),
]

_lock = threading.Lock()
_holders: list[bool] = []  # for each thread or pipeline that is computing, whether it is exact
_callers: list[Any] = []


def _read(setting: Setting) -> Any:
    with contextlib.suppress(RuntimeError):
        return setting.read()


def _pin() -> None:
    for setting, callers in zip(_SETTINGS, _callers, strict=True):
        wanted = setting.exact if any(_holders) else setting.usual
        current = _read(setting)
        if callers is not None and current != wanted and (current, wanted) != ("none", "ieee"):
            setting.write(wanted)


@contextlib.contextmanager
def pinned(exact: bool = False) -> Iterator[None]:
    """The settings are the whole process's, so the first to enter saves them, and the last to leave restores them."""
    with _lock:
        if not _holders:
            _callers[:] = map(_read, _SETTINGS)
        _holders.append(exact)
        _pin()
    try:
        # These are the thread's own. A default device is a torch function mode.
        with torch.inference_mode(False), torch.no_grad(), torch._C.DisableTorchFunction():  # noqa: SIM117
            with torch.autocast("cpu", enabled=False), _without_gpu_autocast():
                yield
    finally:
        with _lock:
            _holders.remove(exact)
            _pin() if _holders else _restore()


def _restore() -> None:
    for setting, callers in zip(_SETTINGS, _callers, strict=True):
        if callers is not None and _read(setting) != callers:
            setting.write(callers)


def _without_gpu_autocast() -> contextlib.AbstractContextManager:
    return torch.autocast("cuda", enabled=False) if torch.is_autocast_enabled("cuda") else contextlib.nullcontext()
