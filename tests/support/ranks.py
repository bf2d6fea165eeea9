import os
import socket
import subprocess
import sys
from pathlib import Path


def torchrun(world, *command, cwd=None):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = f"--nproc-per-node={world} --master-addr=127.0.0.1 --master-port={probe.getsockname()[1]}"
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(__file__).parents[1])}
    launch = [sys.executable, "-m", "torch.distributed.run", *place.split(), *map(str, command)]
    result = subprocess.run(launch, cwd=cwd, env=os.environ | settings, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[:6000]
    return result
