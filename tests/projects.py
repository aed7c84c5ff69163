"""Projects for tests: written to a folder, and loaded as a worker does that cannot see the folder."""

import os
import pickle
import shutil
from pathlib import Path
from textwrap import dedent

from rollout.code import Code


def write(files, folder="."):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else dedent(content).encode())


def sent(*specs):
    """The code of `specs`, with the working directory removed and this process in an empty one."""
    code, here = pickle.loads(pickle.dumps(Code.read(specs))), Path.cwd()
    elsewhere = here.with_name(f"{here.name}-worker")
    elsewhere.mkdir()
    os.chdir(elsewhere)
    shutil.rmtree(here)
    return code


def paths(stored):
    return {path for path in stored if path != "<imports>"}
