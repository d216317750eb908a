"""Send and recv between the devices of one context.

The client pairs them, in the order of issue, so a send that fails can never shift the later values.
"""

from collections import deque

from eagermesh.client import executors, scopes
from eagermesh.client.devices import Device, Handle
from eagermesh.client.effects import checked_name, issue, moved, out_of_turn
from eagermesh.client.steps import EarlyRecv, Step, current_step
from eagermesh.client.tensor import Tensor, Value


def send(x: Value, name: str, device: scopes.DeviceLike) -> None:
    """Sends a value to a device, for a `recv` of that name there, and does not wait for it."""
    checked_name(name, "a send's name")
    target = scopes.find_device(device, x.device._owner if isinstance(x, Tensor) else scopes.NO_CONTEXT)
    step, value = current_step(target._owner), moved(x, target)
    with step.lock:
        early = _match(step, target, name, EarlyRecv)
        if not isinstance(early, EarlyRecv):
            step.channels.setdefault((target, name), deque()).append(value)
            return
    with out_of_turn():
        issue("send", target, early.slot, value)
        # This finds the slot empty only if the value was spoiled, so that the send never ran.
        issue("slot_abandon", target, early.slot, reason=f"the value sent as {name!r} failed; ctx.sync() says why")


def recv(name: str, device: scopes.DeviceLike | None = None) -> Tensor:
    """The next value sent under a name to a device, or else to the scope's. It may come before the send."""
    checked_name(name, "a recv's name")
    target = scopes.find_device(device)
    step = current_step(target._owner)
    with out_of_turn() as executor:
        with step.lock:
            if isinstance(sent := _match(step, target, name, Handle), Handle):
                return Tensor(sent)
            slot = issue("slot", target)
            step.channels.setdefault((target, name), deque()).append(EarlyRecv(slot, executor))
        received = issue("recv", target, slot)
    if (entered := executors.entered.get()) and not entered[-1]._asynchronous:
        executors.wait_for(received)
    return Tensor(received)


def _match(step: Step, device: Device, name: str, kind: type) -> Handle | EarlyRecv | None:
    step.check()
    unmatched = step.channels.get((device, name))
    if not unmatched or not isinstance(unmatched[0], kind):
        return None
    if len(unmatched) == 1:
        del step.channels[device, name]
    return unmatched.popleft()
