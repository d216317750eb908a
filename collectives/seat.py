"""All that one rank holds once its group has formed."""

import contextlib
from dataclasses import dataclass

from eagermesh.collectives.arena import Arena
from eagermesh.collectives.linker import Lanes
from eagermesh.collectives.monitor import Monitor
from eagermesh.collectives.roster import Roster
from eagermesh.collectives.survey import Survey


@dataclass(frozen=True)
class Seat:
    key: str
    roster: Roster
    monitor: Monitor
    survey: Survey
    lanes: Lanes
    message_lanes: Lanes
    arena: Arena | None
    resources: contextlib.ExitStack  # releases all of the above
