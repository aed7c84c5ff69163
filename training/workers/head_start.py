"""A run's own workers import torch and transformers while the driver does the same, and checks its input.

Until the checks have passed they are only processes: they have no scheduler, no model and no hold on a GPU.
"""

from contextlib import AbstractContextManager, nullcontext

from dataflow import devices
from dataflow.errors import ClusterError
from dataflow.placement import EPISODES, TRAINER, Spec, local_specs
from dataflow.processes import start_early
from training.config.keys import Config


def head_start(config: Config) -> AbstractContextManager[None]:
    """Start the workers that a run of `config` is going to ask for. A wrong guess costs only their time."""
    if config.cluster.address:
        return nullcontext()
    evaluates = bool(config.data.eval) and not config.eval.external
    try:
        specs = local_specs(config.needs(config.fresh_per_step > 0, evaluates), devices.visible_gpus())
    except ClusterError:
        # The driver says so in its turn.
        return nullcontext()
    return start_early({spec: _modules(spec, config) for spec in specs})


def _modules(spec: Spec, config: Config) -> list[str]:
    # Arrow imports pandas when it first meets a Python list.
    modules = ["pandas"]
    if TRAINER in spec.roles:
        modules += ["training.trainer.rank"]
    if spec.roles != (TRAINER,):
        modules += ["rollout.worker", "transformers.models.auto.tokenization_auto"]
        if config.rollout.engine == "builtin" or (config.rollout.engine == "auto" and not spec.gpus):
            modules += ["rollout.engines.builtin"] * (EPISODES not in spec.roles)
    return modules
