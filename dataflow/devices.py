"""Which GPUs a process may use, found without starting CUDA."""

import os
import subprocess
import sys
from itertools import takewhile

VARIABLE = "CUDA_VISIBLE_DEVICES"
_hidden: tuple[str, ...] | None = None


def visible_gpus() -> tuple[str, ...]:
    """This process's GPUs, as CUDA_VISIBLE_DEVICES would name them: by index or UUID."""
    if _hidden is not None:
        return _hidden
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        present = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return ()
    if VARIABLE not in os.environ:
        return tuple(present)
    # CUDA, too, stops reading at the first entry that names no device, such as -1 or Slurm's NoDevFiles.
    names = (name.strip() for name in os.environ[VARIABLE].split(","))
    return tuple(takewhile(lambda n: n.startswith(("GPU-", "MIG-")) or (n.isdigit() and int(n) < len(present)), names))


def hide_gpus() -> None:
    """Keep this process off the GPUs, which it can still hand to the workers that it starts."""
    global _hidden
    _hidden = visible_gpus()
    os.environ[VARIABLE] = ""


def original_environment() -> dict[str, str]:
    """This process's environment, with the GPUs that `hide_gpus` took from it."""
    return os.environ | ({} if _hidden is None else {VARIABLE: ",".join(_hidden)})


def isolate(gpus: tuple[str, ...]) -> None:
    """Make `gpus` this process's first devices, and its only ones if CUDA has not yet started."""
    seen = visible_gpus()
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        if seen != gpus:
            os.environ[VARIABLE] = ",".join(gpus)
    elif not gpus or seen[: len(gpus)] != gpus:
        raise RuntimeError(
            f"CUDA started in this worker before it was given {'GPU ' + ','.join(gpus) if gpus else 'the CPU'}. "
            f"Start each worker with its own {VARIABLE}, as `rollbook worker` does"
        )
