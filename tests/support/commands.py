"""The command line in a process of its own."""

import contextlib
import signal
import subprocess
import sys


@contextlib.contextmanager
def denoising(folder, *flags):
    """Yields `ditfuse generate` once it has begun to denoise, and what it has written to stderr so far."""
    with subprocess.Popen(
        [sys.executable, "-m", "ditfuse", "generate", *flags],
        cwd=folder,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # Background jobs inherit it ignored.
    ) as process:
        err = b""
        while b"denoising" not in err and process.poll() is None:
            err += process.stderr.read1()
        yield process, err
