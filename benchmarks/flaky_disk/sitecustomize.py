"""Python runs this as it starts in a process that has the variables of `flaky_disk`."""

import errno
import os
import random
import sys
from types import FrameType

CALLS = {"open", "os.link", "os.rename", "os.remove", "os.mkdir", "os.listdir", "os.scandir"}
FOLDER, RATE, TALLY = (os.environ[f"FLAKY_{name}"] for name in ("FOLDER", "RATE", "TALLY"))
chance = random.SystemRandom()


def strike(event: str, arguments: tuple[object, ...]) -> None:
    if event not in CALLS or not f"{arguments[0]}/".startswith(f"{FOLDER}/") or chance.random() >= float(RATE):
        return
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("storage."):
        frame = frame.f_back
    if frame:
        with open(TALLY, "ab") as tally:
            tally.write(b".")
        code = chance.choice([errno.EIO, errno.ESTALE])
        raise OSError(code, os.strerror(code), str(arguments[0]))


sys.addaudithook(strike)
