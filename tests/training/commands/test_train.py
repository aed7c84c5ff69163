"""`rollbook train` as a user types it."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import storage
from tests.runs import TASK, distance, table, uncommitted, until
from training.cli import execute


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("train.learning_rat=1", "unknown key train.learning_rat; did you mean train."),
        ("lr=1", "did you mean train.lr?"),
        ("trian.lr=1", "did you mean train.lr?"),
        ("train.lr=-1", "train.lr=-1: input should be greater than or equal to 0"),
        ("train.lr=nan", "train.lr=nan"),
        ("run.steps=many", "run.steps='many'"),
        ("train.algorithm=ppo", "'grpo'"),
        ("train.lr", "should be key=value"),
        ("data.train=absent.jsonl", "absent.jsonl"),
        ("data.train=empty.jsonl", "empty.jsonl has no rows"),
        ("data.train=gap.jsonl", "gap.jsonl, line 2"),
        ("data.max_prompt_tokens=3", "every prompt of data.train is too long"),
        ("model.name=./absent", "there is no folder ./absent"),
        ("model.name=.", "not a Hugging Face model"),
        ("reward.functions=broken.py:score", "broken.py, line 1 does not import"),
        ("filter.groups=passrate > 0", "did you mean pass_rate?"),
        ("eval.every=2", "eval.every needs data.eval"),
        ("eval.command=absent {output}", "no program absent"),
        ("run.dir=.", "is not empty"),
        ("run.dir=empty.jsonl", "empty.jsonl"),
    ],
)
def test_bad_input_exits_with_2_and_names_its_cause(argument, cause, settings, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    files = {"empty.jsonl": "", "gap.jsonl": '{"prompt": "a"}\n{"answer": 1}\n', "broken.py": "import absent_module\n"}
    for name, text in files.items():
        Path(name).write_text(text)
    assert execute(["train", *settings, argument]) == 2
    message = capsys.readouterr().err
    assert cause in message
    assert len(message) < 400
    assert sorted(os.listdir()) == sorted(files)


@pytest.mark.clusters
@pytest.mark.timeout(600)
def test_signals_stop_a_run_of_its_own_resumably_and_leave_no_process(settings, train, tmp_path):
    overrides = ["run.steps=40", f"data.eval={TASK}:held_out", "eval.every=20"]
    command = [
        sys.executable,
        "-m",
        "training.run",
        *settings,
        *overrides,
        f"run.dir={tmp_path}",
        "cluster.dashboard=0",
    ]
    step = 0
    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9), (signal.SIGTERM, 143)):
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as driver:
            assert "Dashboard: http://127.0.0.1:" in driver.stdout.readline()
            next(
                line
                for line in driver.stdout
                if line.startswith("step ") and int(line[5:].partition("/")[0]) > step + 1
            )
            family = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)]
            listening = {c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"}
            driver.send_signal(number)
            sent, rest = time.monotonic(), driver.stdout.read()
        assert (driver.returncode, listening) == (status, {"127.0.0.1"})
        assert "Traceback" not in rest
        until(lambda: not any(p.is_running() and p.status() != "zombie" for p in family), 10)  # noqa: B023
        assert time.monotonic() - sent < 10
        step = storage.open_run(tmp_path).step
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    printed = subprocess.run(command, capture_output=True, text=True, check=True, env=ascii_only)
    run = storage.open_run(tmp_path)
    assert f"Resuming after step {step}." in printed.stdout
    assert "eval, step 0 -> 40: " in printed.stdout
    assert f"Model:  {run.model_path()}" in printed.stdout
    assert ("\x1b" not in printed.stdout, printed.stderr) == (True, "")
    assert (run.evals().step.tolist(), len(table(run.ledger())), uncommitted(run)) == ([0, 20, 40], 320, [])
    assert distance(run, train("run.steps=40")) == 0
