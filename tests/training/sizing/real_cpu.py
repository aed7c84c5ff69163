"""The memory of a real run on this machine's CPU."""

import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil


def peaks(arguments):
    """The most resident bytes of `rollbook train` with all its processes, as "host", and of each kind of worker."""
    command = [sys.executable, "-m", "training.cli", "train", *arguments]
    found = Counter()
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            with suppress(psutil.Error, IndexError):
                now = Counter()
                for process in (driver, *driver.children(recursive=True)):
                    now["host"] += (size := process.memory_info().rss)
                    if "dataflow.worker" in (words := process.cmdline()):
                        roles = words[-1].partition("-")[0]
                        now[roles] = max(now[roles], size)
                found |= now
            time.sleep(0.05)
    assert driver.returncode == 0
    return found
