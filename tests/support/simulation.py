"""Runs every rank's opening and plan in one thread, with no sockets, and counts what they send."""

from collections import Counter, defaultdict, deque

import numpy as np

from eagermesh.collectives.algorithms import arithmetic
from eagermesh.collectives.algorithms.opening import legs_of
from eagermesh.collectives.engines import bundles
from eagermesh.native.codes import Action, Space

HEADER_BYTES = 16


def traffic(plans):
    """The most rounds on any rank, and the bytes from each rank to each other."""
    rounds, sent = 0, Counter()
    for rank, plan in enumerate(plans):
        steps = list(plan.unrolled())
        rounds = max(rounds, sum(step.action is Action.AWAIT for step in steps))
        for step in steps:
            if step.action is Action.SEND:
                sent[rank, step.peer] += step.length
    return rounds, sent


def bytes_leaving(sent, places):
    """What each place sends to the others, where `places` gives each rank's."""
    totals = Counter()
    for (source, target), size in sent.items():
        if places[source] != places[target]:
            totals[places[source]] += size
    return totals


class Network:
    """Links that hold nothing: a round ends only when its peers have come to the matching transfers."""

    def __init__(self):
        self._offered, self._wanted = defaultdict(deque), defaultdict(deque)
        self._unfinished, self._ready = Counter(), deque()

    def run(self, programs):
        """A program yields each round's transfers, as (sends, peer, bytes)."""
        self._ready += range(len(programs))
        running = set(self._ready)
        while self._ready:
            rank = self._ready.popleft()
            if (transfers := next(programs[rank], None)) is None:
                running.remove(rank)
                continue
            self._unfinished[rank] = len(transfers)
            for sends, peer, view in transfers:
                link = (rank, peer) if sends else (peer, rank)
                (self._offered if sends else self._wanted)[link].append(view)
                self._move(link)
        assert not running, "deadlock"

    def _move(self, link):
        offered, wanted = self._offered[link], self._wanted[link]
        while offered and wanted:
            count = min(len(offered[0]), len(wanted[0]))
            wanted[0][:count] = offered[0][:count]
            for rank, views in zip(link, (offered, wanted), strict=True):
                if len(rest := views.popleft()[count:]):
                    views.appendleft(rest)
                else:
                    self._unfinished[rank] -= 1
                    if not self._unfinished[rank]:
                        self._ready.append(rank)


def run(plans, inputs, output_lengths, op="sum", attachments=None, in_place=False):
    """A rank's input may be a list of arrays, and its output's length a list of lengths."""
    inputs = [each if isinstance(each, list) else [each] for each in inputs]
    dtype, output_lengths = next(each for each in inputs if each)[0].dtype, list(output_lengths)
    outputs = [[np.zeros(length, dtype) for length in np.atleast_1d(each)] for each in output_lengths]
    if in_place:
        inputs = outputs = [[each[0].copy()] for each in inputs]

    def program(rank):
        memory = {
            Space.INPUT: inputs[rank],
            Space.OUTPUT: outputs[rank],
            Space.SCRATCH: [np.full(plans[rank].scratch_bytes, 0xA5, "u1")],
            Space.ATTACHED: attachments[rank] if attachments else [],
        }

        def view(place, size):
            found = np.frombuffer(memory[place.space][place.which], "u1")
            assert 0 <= place.offset <= len(found) - size
            return found[place.offset : place.offset + size]

        def values(place, count):
            kind = arithmetic.partial_dtype(dtype) if place.partial else dtype
            return view(place, count * kind.itemsize).view(kind)

        transfers = []
        for action, peer, length, targets, sources in plans[rank].unrolled():
            if action in (Action.SEND, Action.RECEIVE):
                transfers.append((action is Action.SEND, peer, view((targets or sources)[0], length)))
            elif action is Action.AWAIT:
                yield transfers
                transfers = []
            else:
                assert not transfers and targets[0].space is not Space.INPUT
                if action is Action.REDUCE:
                    operands = [(values(place, length), place.depth) for place in sources]
                    result = arithmetic.reduce(operands, op, dtype, len(plans), targets[0].partial)
                    values(targets[0], length)[:] = result
                else:
                    view(targets[0], length)[:] = peer if action is Action.FILL else view(sources[0], length)
        assert not transfers

    Network().run([program(rank) for rank in range(len(plans))])
    return [each if isinstance(length, list) else each[0] for each, length in zip(outputs, output_lengths, strict=True)]


def open_call(topology, signatures, attachments):
    """A large group's opening. Gives each rank's runs, the rounds on the longest path, and each link's bytes."""
    size, links, sent = topology.size, defaultdict(deque), Counter()
    known = [[bundles.Run(range(rank, rank + 1), signatures[rank], attachments[rank])] for rank in range(size)]
    legs, rounds = {rank: deque(legs_of(topology, rank)) for rank in range(size)}, [0] * size
    while legs:
        left = sum(map(len, legs.values()))
        for rank, own in legs.items():
            while own and (own[0].sends or links[own[0].peer, rank]):
                if (leg := own.popleft()).sends:
                    links[rank, leg.peer].append((bundle := bundles.encode(known[rank]), rounds[rank] + 1))
                    sent[rank, leg.peer] += HEADER_BYTES + len(bundle)
                else:
                    bundle, arrival = links[leg.peer, rank].popleft()
                    known[rank], rounds[rank] = bundles.merge(known[rank], bundle, size), max(rounds[rank], arrival)
        legs = {rank: own for rank, own in legs.items() if own}
        assert sum(map(len, legs.values())) < left, "deadlock"
    assert not any(links.values())
    return known, max(rounds), sent
