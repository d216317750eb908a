"""The command line. Each command imports what it needs, so that --help is quick."""

import math
import sys
from pathlib import Path
from typing import Annotated

import typer

from eagermesh.core.errors import Error
from eagermesh.deploy.launch.failure_policy import GRACE_SECS, MAX_RESTARTS, OnFailure, checked_policy
from eagermesh.deploy.metrics_flag import MetricsPort, use_metrics_port
from eagermesh.deploy.processes.children import MAX_PROCESSES
from eagermesh.deploy.tls_flags import with_tls_flags

# No markup and no pretty tracebacks: paths stay text, and local variables, the token among them, stay unprinted.
_app = typer.Typer(
    help="Start eagermesh workers and jobs, and look at clusters and checkpoints.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_Size = Annotated[int, typer.Option("-n", metavar="N", min=1, max=MAX_PROCESSES, help="How many processes to start.")]
_MemoryLimit = Annotated[
    str | None, typer.Option(metavar="SIZE", help="The most memory for a worker's tensors, such as 512M or 4G.")
]
_CheckpointRoot = Annotated[
    str | None, typer.Option(metavar="DIR", help="The directory or URL under which a worker may keep checkpoints.")
]
_DataRoot = Annotated[
    str | None,
    typer.Option(
        metavar="DIR",
        help="The directory or URL under which a worker may load and save.  [default: the checkpoint root]",
    ),
]
_AllowCode = Annotated[
    bool, typer.Option("--allow-code", help="Let clients run any Python function on a worker, with em.map_shards.")
]
_Load = Annotated[
    list[str] | None,
    typer.Option(metavar="MODULE", help="A module that registers ops: a dotted name or a .py file. May be repeated."),
]


@_app.command(context_settings={"allow_interspersed_args": False})
@with_tls_flags
def run(
    size: _Size,
    script: Annotated[str, typer.Argument(help="A Python script or module, in which em.init() joins the job.")],
    args: Annotated[list[str] | None, typer.Argument(help="Passed to it unchanged.")] = None,
    is_module: Annotated[bool, typer.Option("-m", help="Run a module or package by name, as python -m does.")] = False,
    on_failure: Annotated[
        OnFailure, typer.Option(help="When a task fails: stop the others, go on without it, or start it again.")
    ] = OnFailure.STOP,
    max_restarts: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help=f"How often each rank may be restarted.  [default: {MAX_RESTARTS}]"),
    ] = None,
    grace: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long a task that is told to stop has before SIGKILL.")
    ] = GRACE_SECS,
    metrics_port: MetricsPort = None,
) -> None:
    """Run a script as N tasks on this machine."""
    from eagermesh.deploy.launch.launcher import launch

    use_metrics_port(metrics_port, size)
    raise typer.Exit(launch(size, script, args or [], checked_policy(on_failure, max_restarts, grace), is_module))


@_app.command()
@with_tls_flags
def up(
    size: _Size,
    cluster_file: Annotated[Path, typer.Option(metavar="FILE", help="Where to write the file for em.connect(FILE).")],
    on_failure: Annotated[
        OnFailure, typer.Option(help="When a worker dies: stop the others, go on without it, or start it again.")
    ] = OnFailure.CONTINUE,
    max_restarts: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="How often each worker may be restarted.  [default: no limit]"),
    ] = None,
    load: _Load = None,
    memory_limit: _MemoryLimit = None,
    metrics_port: MetricsPort = None,
    checkpoint_root: _CheckpointRoot = None,
    data_root: _DataRoot = None,
    allow_code: _AllowCode = False,
) -> None:
    """Run N workers on this machine until stopped."""
    from eagermesh.deploy.workers.serving import serve_local_cluster, worker_options

    use_metrics_port(metrics_port, size)
    checked_policy(on_failure, max_restarts, GRACE_SECS)
    by_default = math.inf if on_failure is OnFailure.RESTART else 0
    restarts = by_default if max_restarts is None else max_restarts
    stops = on_failure is OnFailure.STOP
    options = worker_options(memory_limit, checkpoint_root, data_root, allow_code)
    raise typer.Exit(serve_local_cluster(size, cluster_file, load or [], options, restarts, stops=stops))


@_app.command()
@with_tls_flags
def worker(
    cluster: Annotated[Path, typer.Option(metavar="FILE", help="A JSON file that lists each job's addresses.")],
    job: Annotated[str, typer.Option(metavar="NAME", help="This worker's job.")],
    task: Annotated[int, typer.Option(metavar="N", help="This worker's index in the job.")],
    insecure: Annotated[bool, typer.Option("--insecure", help="If no token is given, let anyone in.")] = False,
    load: _Load = None,
    memory_limit: _MemoryLimit = None,
    metrics_port: MetricsPort = None,
    checkpoint_root: _CheckpointRoot = None,
    data_root: _DataRoot = None,
    allow_code: _AllowCode = False,
) -> None:
    """Run one worker of a cluster until stopped."""
    from eagermesh.deploy.workers.serving import serve_worker, worker_options

    use_metrics_port(metrics_port)
    options = worker_options(memory_limit, checkpoint_root, data_root, allow_code)
    raise typer.Exit(serve_worker(cluster, job, task, insecure, load or [], options))


@_app.command()
@with_tls_flags
def bench(
    size: Annotated[
        int | None,
        typer.Option("-n", metavar="N", min=1, max=MAX_PROCESSES, help="How many tasks to start.  [default: 2]"),
    ] = None,
    call: Annotated[
        str,
        typer.Option(metavar="NAME", help="all_reduce, broadcast, all_gather, reduce_scatter, all_to_all or sendrecv."),
    ] = "all_reduce",
    sizes: Annotated[str, typer.Option(metavar="LIST", help="Array sizes in bytes.")] = "4,4K,64K,1M,16M,128M",
    dtype: Annotated[str, typer.Option(metavar="NAME", help="The arrays' element type.")] = "float32",
    shared: Annotated[bool, typer.Option("--shared", help="Use arrays from Group.empty.")] = False,
    seconds: Annotated[float, typer.Option(metavar="S", help="How long to measure each size.")] = 0.5,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Measure latency and bandwidth, here or across a cluster.

    If the environment describes a job, this process joins it as one task. Otherwise it starts N tasks here.
    """
    from eagermesh.deploy.bench.command import run_bench
    from eagermesh.deploy.bench.request import checked_request

    raise typer.Exit(run_bench(checked_request(call, sizes, dtype, shared, seconds), size, as_json))


@_app.command()
@with_tls_flags
def status(
    target: Annotated[
        str | None,
        typer.Argument(metavar="CLUSTER_FILE | HOST:PORT", help="By default, your jobs on this machine."),
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Ask again every second, until Ctrl-C.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
    timeout: Annotated[float, typer.Option(metavar="S", help="How long a task may take to reply.")] = 3.0,
    only: Annotated[bool, typer.Option("--only", help="Ask the task at HOST:PORT and no other, as a probe.")] = False,
) -> None:
    """Show each task's health, and who waits for whom.

    The exit status is 0 if every task replied, and 3 if any did not.
    """
    from eagermesh.deploy.status.command import show_status

    raise typer.Exit(show_status(target, watch, as_json, timeout, only))


@_app.command()
def checkpoint(
    path: Annotated[str, typer.Argument(help="A folder of checkpoints, one step's folder, or a TensorFlow prefix.")],
) -> None:
    """List the tensors in a checkpoint, ours or TensorFlow's."""
    from eagermesh.client.checkpoint.reader import CheckpointReader, listing

    typer.echo(listing(CheckpointReader(path)).encode(sys.stdout.encoding, "backslashreplace"), nl=False)


def main() -> None:
    try:
        _app(prog_name="eagermesh")
    except (Error, OSError) as error:
        sys.exit(f"eagermesh: {error}")
