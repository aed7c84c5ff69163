"""The model of any step of a run, as a Hugging Face folder. The run is only read."""

import asyncio
import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from dataflow.placement import TRAINER, Needs
from rollout.model.source import starting_folder
from storage.errors import InputError
from storage.folder import Folder
from storage.forks import check_step
from storage.history import History
from storage.models import INDEX, companions, weight_files
from storage.plan import Plan
from training import project
from training.config.loading import config_from
from training.monitoring.progress import Progress
from training.preflight import read_inputs
from training.workers.cluster import open_run_cluster
from training.workers.failures import FailurePolicy
from training.workers.trainer import Trainer

KEPT_IN_FLOAT32 = ("e_score_correction_bias", "A_log")
"""A router's bias and a recurrent layer's decay, which 16-bit checkpoints do not round either."""


def export_model(history: History, step: int, out: Path, dtype: str | None, overrides: Sequence[str] = ()) -> None:
    """`out` appears only once it is whole. With no `dtype`, the weights keep the type that they are stored in."""
    check_step(history, step)
    if others := [text for text in overrides if not text.startswith(("cluster.", "train.workers", "model.name"))]:
        raise InputError(f"{others[0]}: an export takes only cluster.KEY, train.workers and model.name")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out: {out} is already there, and is not an empty folder")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent)
    except OSError as error:
        raise InputError(f"--out: {out} cannot be written: {error.strerror}") from None
    with scratch:
        model, pins = Path(scratch.name, "model"), history.record.pins
        if saved := history.saved["model"].get(step):
            for file in saved.files:
                (copy := model / file.path.removeprefix(f"{saved.path}/")).parent.mkdir(parents=True, exist_ok=True)
                history.folder.download(file.path, copy)
                history.folder.verify(file, str(copy))
        elif not step and pins:
            start = starting_folder(pins.model, pins.revision)
            model.mkdir()
            for path in (*companions(start), *weight_files(start), *start.glob(INDEX)):
                shutil.copyfile(path, model / path.name)
        else:
            model = asyncio.run(_roll_forward(history.as_of(step), Folder(scratch.name), overrides))
        if dtype:
            _convert(model, dtype)
        model.replace(out)


async def _roll_forward(past: History, scratch: Folder, overrides: Sequence[str]) -> Path:
    """With as many ranks as took the steps, since that decides their rounding."""
    pins, start = past.record.pins, past.newest("checkpoint")
    assert pins
    steps = past.steps_after(start.step if start else 0)
    plans = (Plan.read(past.folder, planned.plan) for planned, _ in steps)
    project.announce(past.folder.url, [program for plan in plans for program in project.programs_of_plan(plan)])
    last = past.last_execution()
    stored = {name: past.origin.config[name] for name in ("run", "train")}
    stored["train"] = (
        stored["train"] | dict.fromkeys(("advantage", "loss", "epochs")) | {"workers": last and last.ranks}
    )
    stored |= {"model": past.origin.config["model"] | {"name": pins.model}}
    template = past.origin.config["data"]["chat_template"]
    config = config_from(stored | {"data": {"chat_template": template}}, overrides)
    inputs = read_inputs(config, pins, trains=False, evaluates=False)
    if inputs.pins.weights != pins.weights:
        raise InputError(
            f"{inputs.pins.model} does not have the weights that the run began with: name them in model.name"
        )
    needs, progress = Needs({TRAINER: config.train.workers}), Progress(steps=past.step, step=past.step)
    quiet = config.cluster.model_copy(update={"dashboard": False})
    async with open_run_cluster(
        quiet, needs, client=None, folder=scratch, owner=scratch.url, progress=progress
    ) as cluster:
        trainer = Trainer(cluster, FailurePolicy(config.cluster.max_restarts), None, inputs, last)
        await trainer.catch_up(past, lambda damaged: past.saved["checkpoint"].pop(damaged.step))
        saved = await trainer.save("model", past.step)
    scratch.remove([scratch.receipt(file.path) for file in saved.files])
    return Path(scratch.at(saved.path))


def _convert(model: Path, dtype: str) -> None:
    """A tensor at a time."""
    import torch
    from safetensors import safe_open

    from rollout.model.tensor_file import TensorFile
    from training.trainer.export import with_dtype

    def converted(name: str, tensor: torch.Tensor) -> torch.Tensor:
        stays = not tensor.is_floating_point() or name.endswith(KEPT_IN_FLOAT32)
        return tensor if stays else tensor.to(getattr(torch, dtype))

    size = 0
    for path in weight_files(model):
        with safe_open(path, "pt") as tensors:
            like = {name: converted(name, tensors.get_tensor(name).to("meta")) for name in tensors.keys()}  # noqa: SIM118
            (file := TensorFile(path.with_suffix(".new"), like)).create()
            for name in like:
                if (
                    not (tensor := converted(name, stored := tensors.get_tensor(name)))
                    .isfinite()
                    .equal(stored.isfinite())
                ):
                    raise InputError(f"--dtype: {name} has values that are too large for {dtype}")
                file.write(name, tensor)
        file.path.replace(path)
        size += sum(tensor.nbytes for tensor in like.values())
    if (index := model / INDEX).exists():
        index.write_text(json.dumps(json.loads(index.read_bytes()) | {"metadata": {"total_size": size}}))
    (model / "config.json").write_text(with_dtype((model / "config.json").read_bytes(), dtype))
