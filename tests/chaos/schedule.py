"""Which jobs a run has, and which faults each suffers."""

from eagermesh.collectives.algorithms.topology import Limits
from tests.chaos.job import Layout

SHORT_HEARTBEAT_SECS = 2
# Dozens of tasks on a few cores keep each other silent for longer.
CROWDED_HEARTBEAT_SECS = 8
# Long enough that no kill is noticed thanks to it, and that a busy machine raises no false alarm.
LONG_HEARTBEAT_SECS = 60
MOST_FAULTS_A_JOB = 17
MOST_FAULTS_A_LARGE_JOB = 9  # each takes several times as long
RECOVERY = [
    "kill during shrink",
    "kill during rejoin",
    "brief freeze",
    "brief freeze during shrink",
    "Ctrl-C",
    "Ctrl-C during shrink",
]
PARTITIONS = ["uneven partition", "even partition", "partition during shrink"]


def plan(count, rng, with_hosts):
    """Jobs, each with its faults: a kill, every other kind that suits the job, and then kinds drawn by chance."""

    def local(transport):
        layout = Layout(transport, rng.choice([3, 4, 4, 5]), LONG_HEARTBEAT_SECS)
        return layout, RECOVERY, [*4 * ["kill"], "brief freeze", "Ctrl-C"]

    def hasty():
        layout = Layout(rng.choice(["shm", "tcp", "grpc"]), rng.choice([4, 5]), SHORT_HEARTBEAT_SECS)
        return layout, ["long freeze", "long freeze during shrink"], 3 * ["kill", "brief freeze"]

    def spread():
        placement = rng.choice([(0, 1, 2, 3), (0, 0, 1, 2), (0, 1, 2, 2)])
        security = rng.choice(["default", "default", "certificates", "plaintext"])
        layout = Layout(rng.choice(["auto", "auto", "grpc"]), 4, SHORT_HEARTBEAT_SECS, placement, security)
        return layout, PARTITIONS, ["long freeze", *3 * ["kill", "brief freeze"]]

    def encrypted():
        return Layout("auto", 4, LONG_HEARTBEAT_SECS, (0, 1, 2, 3)), RECOVERY, [*4 * ["kill"], "Ctrl-C"]

    def large():
        """Some stay large enough to link lazily after their losses, and some do not."""
        size = Limits().mesh_ranks + rng.choice([1, 2, 4])
        if with_hosts and rng.random() < 0.5:
            placement = tuple(4 * task // size for task in range(size))
            layout = Layout("auto", size, CROWDED_HEARTBEAT_SECS, placement)
            return layout, [*RECOVERY, "long freeze", "uneven partition"], 6 * ["kill", "Ctrl-C"]
        return Layout(rng.choice(["shm", "tcp"]), size, LONG_HEARTBEAT_SECS), RECOVERY, 3 * ["kill"]

    def driven():
        size = rng.choice([3, 4])
        placement = (0, 1, 2, 2)[:size] if with_hosts and rng.random() < 0.4 else None
        layout = Layout(rng.choice(["auto", "tcp"]), size, SHORT_HEARTBEAT_SECS, placement, is_driven=True)
        required = ["Ctrl-C in the client", "kill of the client", "long freeze of a worker", "brief freeze of either"]
        return layout, required, 4 * ["kill of a worker", "Ctrl-C in the client"]

    while count:
        between_hosts = [spread(), encrypted()] if with_hosts else []
        jobs = [local("shm"), *between_hosts, driven(), local("tcp"), large(), hasty(), local("grpc")]
        for done, (layout, required, common) in enumerate(jobs):
            most = MOST_FAULTS_A_LARGE_JOB if layout.size > Limits().mesh_ranks else MOST_FAULTS_A_JOB
            share = min(most, -(-count // (len(jobs) - done)))
            kill = "kill of a worker" if layout.is_driven else "kill"
            kinds = [kill, *rng.sample(required, len(required)), *rng.choices(required + common, k=share)][:share]
            count -= share
            if kinds:
                yield layout, kinds
