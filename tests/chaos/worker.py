"""A worker of a job that one client drives."""

import threading
import time

import eagermesh as em
from tests.chaos import leftovers
from tests.chaos.program import Program


class Worker(Program):
    def run(self):
        before = leftovers.holdings()
        with em.Server(em.ServerDef(em.ClusterSpec.from_file(self.folder / "cluster.json"), "worker", self.index)):
            while not self.is_ordered_to("stop workers"):
                time.sleep(0.05)
            # Stopping the server would also free what it had kept for a client that was killed.
            left = leftovers.lingering(_contexts)
        self.report("closed", left=left or leftovers.held_beyond(before))


def _contexts():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("eagermesh-executor")]


if __name__ == "__main__":
    Worker().run()
