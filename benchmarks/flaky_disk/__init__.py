"""A disk that gives EIO and ESTALE now and then, as a network file system does."""

import os
from pathlib import Path


def flaky_disk(folder: Path, rate: float, tally: Path) -> dict[str, str]:
    """Variables for Python processes in which that share of `storage`'s system calls on `folder` fail.

    Each fault adds a byte to the file `tally`.
    """
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    return {"PYTHONPATH": path, "FLAKY_FOLDER": str(folder), "FLAKY_RATE": str(rate), "FLAKY_TALLY": str(tally)}
