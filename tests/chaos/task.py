"""A task of a job in which all run one script: it works, and recovers as a user's program would."""

import itertools
import os

import eagermesh as em
from tests.chaos import leftovers
from tests.chaos.program import Program, index_of
from tests.chaos.workload import Step

# A group whose forming was cut short may wait in shrink() for members that have gone on to rejoin().
SHRINK_SECS_PER_RANK = 2.5
LEAST_SHRINK_SECS = 15
_LONGEST_ERROR = 2000


class Task(Program):
    def run(self):
        before = leftovers.holdings()
        world = self._enter("init", em.init)
        while (order := self._work(world)) != "stop":
            smaller = order == "shrink" and self._shrink(world)
            world = smaller or self._enter("rejoin", world.rejoin, world)
        world.close()
        del world
        self.report("closed", left=leftovers.held_beyond(before))

    def _work(self, world):
        """Until all ranks have seen an order, or a call fails."""
        generation = world.generation
        try:
            for number in itertools.count():
                with self.interruptible():
                    stop, rejoin = world.all_reduce([self.is_ordered_to(order) for order in ("stop", "rejoin")], "all")
                    self.report("reduced", generation=generation, key=world.state.key, steps=number)
                    if stop:
                        self.report("linked", transports=sorted(set(world.transports.values())))
                        return "stop"
                    if rejoin and world.size < int(os.environ["EAGERMESH_SIZE"]):
                        return "rejoin"
                    Step(world, f"seed {self.seed}, generation {generation}, step {number}").run()
        except em.PeerLostError as error:
            lost = [index_of(world.tasks[rank]) for rank in error.ranks]
            self.report("lost", generation=generation, lost=lost, error=str(error)[:_LONGEST_ERROR])
        except em.AbortedError as error:
            self.report("aborted", generation=generation, error=str(error)[:_LONGEST_ERROR])
        except KeyboardInterrupt:
            self.report("interrupted")
            world.abort()  # it may have landed between calls, and a peer may be waiting for a message
        return "shrink"

    def _shrink(self, world):
        timeout = max(LEAST_SHRINK_SECS, SHRINK_SECS_PER_RANK * world.size)
        while True:
            try:
                with self.interruptible():
                    smaller = self._attempt("shrink", world.shrink, timeout=timeout)
            except KeyboardInterrupt:
                self.report("interrupted")
            else:
                return smaller and self._describe("shrink", smaller, world)

    def _enter(self, how, call, old=None):
        while not (world := self._attempt(how, call)):
            pass
        return self._describe(how, world, old)

    def _attempt(self, how, call, **options):
        self.report("began", how=how)
        try:
            return call(**options)
        except (em.PeerLostError, em.DeadlineError, em.AbortedError) as error:
            self.report("refused", how=how, error=f"{type(error).__name__}: {error}"[:_LONGEST_ERROR])
            return None

    def _describe(self, how, world, old):
        self.report(
            "formed",
            how=how,
            parent=old and old.state.key,
            key=world.state.key,
            generation=world.generation,
            members=[index_of(task) for task in world.tasks],
            rank=world.rank,
            joined=sorted(world.joined),
        )
        return world


if __name__ == "__main__":
    Task().run()
