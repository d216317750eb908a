"""The client of a job that it drives: it computes on sharded tensors, and goes on with whichever workers are left."""

import gc
import itertools

import eagermesh as em
from tests.chaos import leftovers
from tests.chaos.program import Program, index_of
from tests.chaos.sharded_workload import Table


class Client(Program):
    def run(self):
        before = leftovers.holdings()
        with em.connect(self.folder / "cluster.json") as context:
            self._drive(context)
            gc.collect()  # an error's traceback holds tensors
            stats = context.stats().values()
            self.report("linked", transports=sorted({kind for each in stats for kind in each["transports"].values()}))
            left = [f"{each['tensors']} tensors on a worker" for each in stats if each["tensors"]]
        self.report("closed", left=left or leftovers.held_beyond(before))

    def _drive(self, context):
        table = None  # it must outlive a Ctrl-C and a brief freeze
        for number in itertools.count():
            if self.is_ordered_to("stop"):
                return
            try:
                if self.is_ordered_to("rejoin") and len(context.live_workers) < len(context.workers):
                    context.update_server_def()
                    table = None
                with self.interruptible():
                    table = table or Table(context.live_workers, f"seed {self.seed}, step {number}")
                    table.work(f"seed {self.seed}, step {number}")
                    self.report("reduced", members=[index_of(task) for task in table.workers], steps=number)
            except em.PeerLostError as error:
                self.report("lost", error=str(error))
                table = None
            except KeyboardInterrupt:
                self.report("interrupted")


if __name__ == "__main__":
    Client().run()
