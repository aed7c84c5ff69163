"""Runs in a bucket of SeaweedFS's S3 server, reached directly or through a proxy that misbehaves."""

import http.client
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import s3fs
from transformers import AutoModelForCausalLM

from dataflow import devices
from storage import open_run
from storage.errors import InputError
from storage.folder import Folder
from tests.programs import find, free_ports, point_at, running
from tests.runs import TASK, history, table, until, weights
from training.cli import execute


def accepts(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    weed, home, ports = find("weed"), tmp_path_factory.mktemp("seaweedfs"), free_ports(8)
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


@pytest.fixture
def bucket(server, client):
    """The store is known to the shared cluster's workers too."""
    _, variables, before = server
    client.run(point_at, variables)
    yield "s3://runs"
    client.run(point_at, before)


@pytest.fixture
def proxy(server):
    """`proxy.fault(request)` may change the request, or give a status to answer with, or 0 to lose the answer."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def relay(self):
            body, status = self.rfile.read(int(self.headers.get("Content-Length", 0))), front.fault(self)
            data, headers = b"", [("Content-Length", "0")]
            if not status:
                upstream = http.client.HTTPConnection("127.0.0.1", server[0])
                upstream.request(self.command, self.path, body, dict(self.headers))
                answer = upstream.getresponse()
                data, headers = answer.read(), answer.getheaders()
                upstream.close()
            self.close_connection = True
            if status != 0:
                self.send_response_only(status or answer.status)
                for name, value in [*headers, ("Connection", "close")]:
                    if name != "Transfer-Encoding":
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(data)

        do_GET = do_HEAD = do_PUT = do_DELETE = relay

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as front:
        threading.Thread(target=front.serve_forever, args=(0.02,), daemon=True).start()
        point_at({"AWS_ENDPOINT_URL": f"http://127.0.0.1:{front.server_port}"})
        yield front
        front.shutdown()
    point_at(server[1])


@pytest.fixture
def refusal(settings, capsys, monkeypatch):
    """What `rollbook train` says as it exits with 2."""
    monkeypatch.setattr(devices, "hide_gpus", lambda: None)

    def refusal(*overrides):
        assert execute(["train", *settings, *overrides]) == 2
        return capsys.readouterr().err

    return refusal


def test_a_run_in_a_bucket_stops_resumes_and_equals_one_on_a_disk(bucket, start, train, plain_run, tmp_path):
    own = (f"run.dir={bucket}/a b/run", f"data.eval={TASK}:held_out", "checkpoint.every=1")
    job = start(*own, "run.steps=100")
    until(lambda: job._session.progress.step >= 1 or job.status != "running")
    job.stop()
    stopped = job.run.step
    assert (job.run.status, 1 <= stopped < 3) == ("stopped", True)
    train(*own)

    run = open_run(f"{bucket}/a b/run")
    assert (run.status, run.step, len(history(run).starts), run.verify()) == ("finished", 3, 2, [])
    assert run.evals().reward_mean.tolist() == plain_run.evals().reward_mean.tolist()
    assert run.metrics().loss.tolist() == plain_run.metrics().loss.tolist()
    assert table(run.ledger()).advantage.tolist() == table(plain_run.ledger()).advantage.tolist()
    assert set(table(run.trajectories()).completion) >= set(table(plain_run.trajectories()).completion)
    np.testing.assert_array_equal(run.tensors()["steps/3/logprobs"][:], plain_run.tensors()["steps/3/logprobs"][:])
    s3fs.S3FileSystem().get(run.model_path(), str(tmp_path / "model"), recursive=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict()
    assert all(model[name].equal(tensor) for name, tensor in weights(plain_run).items())
    assert Folder(run.path).walk("scratch") == []


@pytest.mark.parametrize("where", ["disk", "bucket"])
def test_racing_writers_get_one_winner(request, tmp_path, where):
    if where == "bucket":
        request.getfixturevalue("server")
    folder, line = Folder(tmp_path if where == "disk" else "s3://runs/race"), threading.Barrier(4)

    def race(key, writer):
        line.wait()
        return folder.create(key, bytes([writer]))

    with ThreadPoolExecutor(4) as pool:
        for key in map(str, range(200 if where == "disk" else 4)):
            won = list(pool.map(race, [key] * 4, range(4)))
            assert sum(won) == 1
            assert folder.get(key) == bytes([won.index(True)])


def test_an_empty_folder_in_a_bucket_is_no_file(server):
    folder = Folder("s3://runs/emptied")
    folder.fs.call_s3("put_object", Bucket="runs", Key="emptied/scratch/", Body=b"")
    assert folder.walk("scratch") == []
    folder.write("scratch/1/weights", b"w")
    assert folder.walk("scratch") == ["scratch/1/weights"]


def test_a_missing_bucket_is_refused_and_not_made(server, refusal):
    assert "there is no bucket 'rnus'" in refusal("run.dir=s3://rnus/run")
    assert s3fs.S3FileSystem().ls("", refresh=True) == ["runs"]
    with pytest.raises(InputError, match="s3://rnus/run"):
        open_run("s3://rnus/run")


def test_a_store_that_ignores_the_condition_is_refused(bucket, proxy, client, refusal):
    def forget_the_condition(request):
        del request.headers["If-None-Match"]
        # The signature would name a header that is gone, so the request is signed again.
        resign(request)

    proxy.fault = forget_the_condition
    message = refusal(f"run.dir={bucket}/careless", f"cluster.address={client.scheduler.address}")
    assert "cannot commit safely: 4 of 4 racing writers" in message
    assert Folder(f"{bucket}/careless").walk("") == []


def resign(request):
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    kept = {name: value for name, value in request.headers.items() if name.lower().startswith("x-amz-")}
    signed = AWSRequest(request.command, f"http://{request.headers['Host']}{request.path}", kept)
    SigV4Auth(Credentials("test", "test"), "s3", "us-east-1").add_auth(signed)
    for name in ("Authorization", "X-Amz-Date"):
        request.headers.replace_header(name, signed.headers[name])


@pytest.mark.parametrize("status", [500, 503, 409, 0])
def test_a_commit_outlives_a_passing_error(proxy, status):
    faults = [status]
    proxy.fault = lambda request: faults.pop() if faults and request.command == "PUT" else None
    folder = Folder("s3://runs/passing")
    assert folder.create(str(status), b"mine")
    assert not faults
    assert folder.get(str(status)) == b"mine"


def test_a_read_outlives_a_passing_error(proxy):
    faults = [0, 503]
    proxy.fault = lambda request: faults.pop() if faults else None
    assert Folder("s3://runs").get("first").startswith(b"This")
    assert not faults


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}, "Unable to locate credentials"),
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "Forbidden"),
        ({"AWS_PROFILE": "absent"}, "profile (absent) could not be found"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:{port}", "AWS_MAX_ATTEMPTS": "1"}, "Could not connect"),
    ],
)
def test_the_clients_own_errors_are_messages(server, refusal, variables, message):
    before = {name: os.getenv(name) for name in variables}
    point_at({name: value and value.format(port=free_ports(1)[0]) for name, value in variables.items()})
    try:
        assert message in refusal("run.dir=s3://runs/unreached")
    finally:
        point_at(before)


def test_a_store_that_goes_away_raises_os_errors(proxy):
    point_at({"AWS_MAX_ATTEMPTS": "1"})
    try:
        proxy.fault = lambda request: None
        folder = Folder("s3://runs/away")
        stream = folder.open(folder.write("file", b"data"))
        proxy.shutdown()
        proxy.server_close()
        for call in (stream.read, folder.names, lambda: folder.create("x", b"x"), lambda: folder.remove(["file"])):
            with pytest.raises(OSError, match="Could not connect"):
                call()
    finally:
        point_at({"AWS_MAX_ATTEMPTS": None})
