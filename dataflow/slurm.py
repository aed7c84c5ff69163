"""A whole cluster as one Slurm job.

dask-jobqueue submits a job for each worker from a scheduler that is already running. Here the scheduler and the driver
are inside the job, so that nothing stays on the login node and a requeued job brings all of it back.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from dataflow.errors import ClusterError
from dataflow.placement import EPISODES, GENERATOR, TRAINER, Needs, Worker, assign_roles, local_specs
from dataflow.sbatch import directive

KEYS, SCHEDULER = "dask.yaml", "scheduler.json"
START_SECONDS = 300
SIGNALLED = "Ending the workers on a signal"
"""What the worker command prints, and the script looks for."""

_SCRIPT = """\
#!/usr/bin/env bash
{directives}
set -eu
home={home}
# Slurm's own --output cannot name every path.
mkdir -p "$home/logs"
exec >>"$home/logs/slurm-$SLURM_JOB_ID.log" 2>&1
cd {cwd}
private=$home/launch/$SLURM_JOB_ID
rm -rf "$private"
host={host}

job() {{ SLURM_TIME_FORMAT=standard scontrol show job "$SLURM_JOB_ID"; }}
# Until the nodes have answered its signal, Slurm calls a running job SIGNALING.
running() {{ [[ $(job) == *JobState=@(RUNNING|SIGNALING)* ]]; }}
preempted() {{ [[ $(job) == *JobState=@(RUNNING|SIGNALING)*PreemptTime=[0-9]* ]]; }}

# Preemption with a grace time signals only the workers. It is passed on as soon as the first of them says so.
workers() {{
    until [[ -s $private/{scheduler} ]]; do sleep 0.2; done
    srun --relative="$1" --nodes="$2" --ntasks="$2" --overlap --cpu-bind=none --export=ALL \\
        --no-kill --kill-on-bad-exit=0 --wait=0 {container}env DASK_CONFIG="$private/{keys}" \\
        {worker} "$private/{scheduler}" --timeout {seconds} "${{@:3}}" |
        {{ sed -u '/{signalled}/q'; if preempted; then kill $$; fi; cat; }}
}}
{pools}

# The driver holds the scheduler, and gives the job its exit status.
{container}{driver} "$private" "$host" \\
    {arguments} &
driver=$!
# A second signal would cut its stop short, and when Slurm ends a job it signals the driver itself.
trap 'trap "" INT TERM; if running; then kill $driver || true; fi' INT TERM
status=0
# A signal ends the first wait early.
wait $driver || wait $driver || status=$?
if ((status)) && preempted; then scontrol requeue "$SLURM_JOB_ID" || true; fi
exit $status
"""


@dataclass(frozen=True)
class Pool:
    """The same workers on each of some consecutive nodes."""

    nodes: range
    gpus: range
    width: int = 1
    processes: int = 1
    roles: tuple[str, ...] = ()

    def flags(self) -> list[str]:
        flags = [f"--devices={','.join(map(str, self.gpus)) or 'cpu'}", f"--processes={self.processes}"]
        return flags + [f"--gpus-per-process={self.width}"] * (self.width > 1) + [f"--role={r}" for r in self.roles]

    def workers(self) -> list[Worker]:
        sets = [tuple(map(str, self.gpus[n * self.width : (n + 1) * self.width])) for n in range(self.processes)]
        return [
            Worker("", self.roles, own, host=str(node), pid=self.gpus.start + number)
            for node in self.nodes
            for number, own in enumerate(sets)
        ]


def divide(needs: Needs, nodes: int, gpus: int) -> list[Pool]:
    """The workers of `nodes` nodes with `gpus` GPUs each. Raises ClusterError if `needs` would not fit on them."""
    width = needs.gpus_per_engine
    if width == 1 or needs.count(GENERATOR) == 0:
        pools = [Pool(range(nodes), range(gpus), processes=gpus or -(-len(local_specs(needs, ())) // nodes))]
    elif width > gpus:
        raise ClusterError(f"a generator spans {width} GPUs of one node, and a node has {gpus}")
    else:
        # A wide worker cannot train, so the split is made now. Trainer ranks fill the first nodes.
        specs = local_specs(needs, [str(number) for number in range(nodes * gpus)])
        full, part = divmod(sum(TRAINER in spec.roles for spec in specs), gpus)
        mixed = range(full, full + bool(part))
        pools = [Pool(where, range(n), 1, n, (TRAINER,)) for where, n in ((range(full), gpus), (mixed, part))]
        for where, first in ((mixed, part), (range(mixed.stop, nodes), 0)):
            count = (gpus - first) // width
            pools.append(Pool(where, range(first, first + count * width), width, count))
    if gpus:
        pools.append(
            Pool(range(nodes), range(0), processes=-(-(needs.count(EPISODES) or 0) // nodes), roles=(EPISODES,))
        )
    pools = [pool for pool in pools if pool.nodes and pool.processes]
    assign_roles(needs, [worker for pool in pools for worker in pool.workers()])
    return pools


def script(
    options: Sequence[str],
    pools: Sequence[Pool],
    home: str,
    cwd: str,
    container: Sequence[str],
    worker: Sequence[str],
    driver: Sequence[str],
    arguments: Sequence[str],
) -> str:
    """`driver` is run with a private folder, the scheduler's host and `arguments`. Logs and keys go under `home`."""
    alone = all(pool.nodes.stop == 1 for pool in pools)
    return _SCRIPT.format(
        directives="\n".join(map(directive, [*options, "--output=/dev/null"])),
        home=_quote(home),
        cwd=_quote(cwd),
        host="127.0.0.1" if alone else """$(sinfo -h -N -n "$SLURMD_NODENAME" -o %o | sed -n 1p)""",
        container="".join(f"{_quote(word)} " for word in container),
        worker=_quote(*worker),
        pools="\n".join(f"workers {pool.nodes.start} {len(pool.nodes)} {_quote(*pool.flags())} &" for pool in pools),
        driver=_quote(*driver),
        arguments=" \\\n    ".join(map(_quote, arguments)),
        keys=KEYS,
        scheduler=SCHEDULER,
        signalled=SIGNALLED,
        seconds=START_SECONDS,
    )


def _quote(*words: str) -> str:
    """On one line, because sbatch looks for directives even inside quotes."""
    return shlex.join(words).replace("\n", "'$'\\n''").replace("\r", "'$'\\r''")
