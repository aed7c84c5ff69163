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


def accepts(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True


@contextmanager
def s3_server(home):
    """SeaweedFS with a bucket called runs. Gives its port, the variables that lead there, and what they were before."""
    import s3fs

    from tests.runs import until

    weed, ports = find("weed"), free_ports(8)
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    flags = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none", "-s3"]
    flags += ["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=16", "-volume.max=64", "-volume.minFreeSpace=0"]
    flags += [f"-{part}.localSocket={home}/{part}" for part in ("filer", "s3")]
    variables = {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports[0]}",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    unset = dict.fromkeys(name for name in os.environ if name.startswith("AWS_") and "METADATA_DISABLED" not in name)
    variables = unset | variables
    before = {name: os.getenv(name) for name in variables}
    point_at(variables)
    with running(
        weed, "server", f"-dir={home}", *flags, *map("-{}={}".format, names, ports), log=home / "log", cwd=home
    ):
        until(lambda: accepts(ports[0]))
        s3fs.S3FileSystem().mkdir("runs")
        s3fs.S3FileSystem().pipe_file("runs/first", b"This waits for the server's volumes.")
        yield ports[0], variables, before
    point_at(before)
    for port in ports:
        for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
            path.unlink()
