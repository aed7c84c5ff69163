"""The kernels that oneDNN keeps."""

import subprocess
import sys

MANY_SHAPES = """
import psutil, torch
from rollout.model.onednn import linear
for rows in range(1, 1000):
    linear(torch.ones(rows, 64), torch.ones(64, 64))
    if rows in (200, 999):
        print(psutil.Process().memory_info().rss >> 20)
"""


def test_memory_does_not_grow_with_the_number_of_shapes():
    early, late = map(int, subprocess.check_output([sys.executable, "-c", MANY_SHAPES]).split())
    assert late - early < 40
