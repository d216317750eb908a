"""The native relay where the extension was built, and the one in Python where it was not.

A relay owns the links to a rank's watched peers. `take` gives the frames that are for this rank, and `fileno` is
readable while there are any. The end of a link comes as a loss whose origin is this rank.
"""

from typing import TYPE_CHECKING

from eagermesh.native.loader import IS_NATIVE

__all__ = ["Relay"]

if TYPE_CHECKING or IS_NATIVE:
    from eagermesh.native.extension import Relay
else:
    from eagermesh.collectives.state.relay.portable_relay import Relay
