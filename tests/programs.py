"""Servers and commands that tests run as processes of their own, on loopback."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

INSTALLED = Path(__file__).parents[1] / ".venv-programs"
PATH = f"{INSTALLED / 'bin'}{os.pathsep}{os.environ['PATH']}"
ROLLBOOK = (sys.executable, "-P", "-m", "training.cli")


def find(name):
    return shutil.which(name, path=PATH) or pytest.skip(f"{name} is not installed; .ci/programs installs it")


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def listening(pid):
    """The addresses on which a process and its descendants accept connections."""
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return {c.laddr.ip for process in family for c in process.net_connections() if c.status == psutil.CONN_LISTEN}


def worker_processes(command):
    """The Dask workers that `command` has started, without their guards."""
    found = []
    for child in psutil.Process(command.pid).children():
        with suppress(psutil.NoSuchProcess):
            found += [child] * ("dataflow.worker" in child.cmdline())
    return found


def gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def running(*command, log, env=None, cwd=None):
    """A process that is killed afterwards, with all that it has started."""
    with open(log, "ab") as stream:
        arguments = list(map(str, command))
        process = subprocess.Popen(arguments, env=os.environ | (env or {}), cwd=cwd, stdout=stream, stderr=stream)
    try:
        yield process
    finally:
        if process.poll() is None:
            for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


def point_at(variables):
    """Run in every process that reaches an S3 store. A client that is cached would keep its old endpoint."""
    import s3fs

    for name, value in variables.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
    s3fs.S3FileSystem.clear_instance_cache()
