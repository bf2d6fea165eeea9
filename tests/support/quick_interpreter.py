"""Spares Triton's interpreter two kinds of work that change no result, and that are over half of its time."""

import dataclasses

import triton.language as tl
from triton.runtime import interpreter

PATCH_LANGUAGE, LAUNCH = interpreter._patch_lang, interpreter.GridExecutor.__call__
_patched = set()


def _launch(executor, *args, **kwargs):
    _patched.clear()  # The last launch undid its patches.
    return LAUNCH(executor, *args, **kwargs)


def _patch_once(function):
    """The interpreter patches the language's modules for a launch, and again for each call of a helper in it."""
    modules = tuple(value for value in function.__globals__.values() if value is tl or value is tl.core)
    if modules in _patched:
        return None
    _patched.add(modules)
    return PATCH_LANGUAGE(function)


def install():
    interpreter._patch_lang, interpreter.GridExecutor.__call__ = _patch_once, _launch
    # It repeats each integer operation in 64 bits, for an assertion that it drops unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
