"""Runs real jobs under seeded faults: python -m tests.chaos --faults 200 --seed 1

A seed fixes the jobs, the faults, their victims and delays, and the work. Timing decides where a fault lands.
"""

import argparse
import random
import statistics
import sys
import time
from collections import Counter, defaultdict

from tests.chaos import checks, leftovers
from tests.chaos.faults import inflict
from tests.chaos.job import running_job
from tests.chaos.schedule import LONG_HEARTBEAT_SECS, plan
from tests.support.hosts import obstacle


class Figures:
    def __init__(self):
        self.counts, self.after_kills = Counter(), defaultdict(list)
        self.false_alarms = self.results = 0

    def __str__(self):
        lines = [f"{count:6}  {kind}" for kind, count in self.counts.most_common()]
        lines.append(f"{self.results:6}  steps checked bit for bit, counting each rank's")
        lines.append(f"{self.false_alarms:6}  faults during which a busy machine outlasted the short heartbeat timeout")
        for size, times in sorted(self.after_kills.items()):
            noticed, recovered = zip(*times, strict=True)
            lines.append(
                f"{len(times):6}  kills among {size} ranks: the error on every survivor within {max(noticed):.3f} s; "
                f"their next finished all-reduce in a median of {statistics.median(recovered):.3f} s, "
                f"at worst {max(recovered):.3f} s"
            )
        return "\n".join(lines)


def run_job(layout, kinds, seed, figures):
    holdings, segments = leftovers.holdings(), leftovers.named_segments()
    with running_job(layout, seed) as job:
        for number, kind in enumerate(kinds):
            episode = inflict(job, kind, random.Random(f"{seed}/{number}"))
            figures.counts[kind] += 1
            if layout.heartbeat < LONG_HEARTBEAT_SECS and (alarm := checks.false_alarm(episode)):
                print(f"not judged, a {kind} of {episode.killed + episode.cut_off}: {alarm}")
                figures.false_alarms += 1
                continue
            if layout.is_driven:
                checks.check_driven_episode(episode)
            else:
                checks.check_episode(episode, layout.size)
            if kind == "kill":
                figures.after_kills[layout.size].append(checks.times_after_kill(episode))
        job.finish()
        if not layout.is_driven:
            checks.check_generations(job.events)
        checks.check_transports(job.events, layout)
        checks.check_leftovers(job.events)
        figures.results += sum(event.kind == "reduced" and event.steps > 0 for event in job.events)
    assert not (left := leftovers.held_beyond(holdings)), f"the launcher's side left behind {left}"
    assert not (left := leftovers.named_segments() - segments), f"segments left behind: {left}"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=15, help="how many to inflict (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: a new one")
    options = parser.parse_args()
    if options.faults < 1:
        parser.error("--faults must be 1 or more")
    if reason := obstacle("net", "nsenter", "ip", "nft"):
        print(f"There will be no partitions: {reason}")
    figures, began = Figures(), time.monotonic()
    print(f"seed {options.seed}")
    try:
        for number, (layout, kinds) in enumerate(plan(options.faults, random.Random(options.seed), not reason)):
            print(f"{time.monotonic() - began:4.0f} s: {len(kinds)} faults for {layout}", flush=True)
            run_job(layout, kinds, f"{options.seed}/{number}", figures)
    except AssertionError as failure:
        print(*getattr(failure, "__notes__", []), sep="\n")
        sys.exit(f"FAILED: {failure}\nRepeat with: {parser.prog} --faults {options.faults} --seed {options.seed}")
    print(f"{figures}\n{options.faults} faults in {time.monotonic() - began:.0f} s: no hang, wrong result or leftover")


if __name__ == "__main__":
    main()
