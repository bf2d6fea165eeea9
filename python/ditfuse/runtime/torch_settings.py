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


def _precision(owner: Any, usual: str) -> Setting:
    def write(value: str) -> None:
        owner.fp32_precision = "none"  # A value that was inherited from a wider switch must go on following it.
        if owner.fp32_precision != value:
            owner.fp32_precision = value

    return Setting(lambda: owner.fp32_precision, write, usual, "ieee")


def _sdpa_kernel(name: str) -> Setting:
    cuda = torch.backends.cuda  # These switches hold for the CPU too.
    return Setting(getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp"), True, True)


_backends: Any = torch.backends
# torch has an older and a newer switch for each precision, and reading the older raises if they disagree. The older
# come first because they set both.
_SETTINGS = [
    Setting(torch.get_default_dtype, torch.set_default_dtype, torch.float32, torch.float32),
    Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest", "highest"),
    _attribute(_backends.cudnn, "allow_tf32", True, False),
    _precision(_backends.cudnn.conv, "tf32"),
    _precision(_backends.cudnn.rnn, "tf32"),
    _precision(_backends.cuda.matmul, "ieee"),
    _precision(_backends.mkldnn.matmul, "ieee"),
    _precision(_backends.mkldnn.conv, "ieee"),
    *map(_sdpa_kernel, ("flash", "mem_efficient", "cudnn", "math")),
    _attribute(_backends.cudnn, "deterministic", False),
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
_left: list[Any] = []  # the values as we last left them


def _read(setting: Setting) -> Any:
    with contextlib.suppress(RuntimeError):
        return setting.read()


def _notice_callers() -> None:
    """Any value that is not as we left it is the caller's, perhaps from another thread."""
    current = list(map(_read, _SETTINGS))
    if _holders:
        current = [old if now == left else now for old, now, left in zip(_callers, current, _left, strict=True)]
    _callers[:] = current


def _pin() -> None:
    for setting, callers in zip(_SETTINGS, _callers, strict=True):
        wanted = setting.exact if any(_holders) else setting.usual
        current = _read(setting)
        if callers is not None and current != wanted and (current, wanted) != ("none", "ieee"):
            setting.write(wanted)
    _left[:] = map(_read, _SETTINGS)


@contextlib.contextmanager
def pinned(exact: bool = False) -> Iterator[None]:
    """The settings are the whole process's, so the first to enter saves them, and the last to leave restores them."""
    with _lock:
        _notice_callers()
        _holders.append(exact)
        _pin()
    try:
        # These are the thread's own. A default device is a torch function mode.
        with torch.inference_mode(False), torch.no_grad(), torch._C.DisableTorchFunction():  # noqa: SIM117
            with torch.autocast("cpu", enabled=False), _without_gpu_autocast():
                yield
    finally:
        with _lock:
            _notice_callers()
            _holders.remove(exact)
            _pin() if _holders else _restore()


def _restore() -> None:
    for setting, callers in zip(_SETTINGS, _callers, strict=True):
        if callers is not None and _read(setting) != callers:
            setting.write(callers)


def _without_gpu_autocast() -> contextlib.AbstractContextManager:
    return torch.autocast("cuda", enabled=False) if torch.is_autocast_enabled("cuda") else contextlib.nullcontext()
