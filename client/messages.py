"""Send and recv between the devices of one context.

The client pairs them, in the order of issue, so a send that fails can never shift the later values.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial
from weakref import WeakSet

from eagermesh.client import executors, scopes, tracing
from eagermesh.client.device_set import DeviceSet
from eagermesh.client.devices import Device, Handle
from eagermesh.client.effects import (
    UNKNOWN,
    check_foreseen,
    check_traceable_on,
    checked_name,
    issue,
    moved,
    out_of_turn,
)
from eagermesh.client.gradients.forward import ForwardAccumulator
from eagermesh.client.gradients.registry import Rule
from eagermesh.client.gradients.tape import GradientTape
from eagermesh.client.recording import Recorder, record, recorders
from eagermesh.client.steps import EarlyRecv, Step, current_step
from eagermesh.client.tensor import Tensor, Value
from eagermesh.core.errors import InvalidArgumentError
from eagermesh.core.ops import Spec
from eagermesh.core.ops_attrs import decode_attrs, encode_attrs

_BACK_TO_THE_SEND = Rule(lambda call, gradient: (gradient,), keeps_inputs=False, keeps_outputs=False)


def send(x: Value, name: str, device: scopes.DeviceLike) -> None:
    """Sends a value to a device, for a `recv` of that name there, and does not wait for it."""
    checked_name(name, "a send's name")
    target = scopes.find_device(device, x.device._owner if isinstance(x, Tensor) else scopes.NO_CONTEXT)
    if trace := tracing.active.get():
        _trace_send(trace, moved(x, target), name)
        return
    step, value = current_step(target._owner), moved(x, target)
    with step.lock:
        if (unmatched := step.channels.get((target, name))) and isinstance(unmatched[0], EarlyRecv):
            _check_no_gradient_is_lost(value, name, unmatched[0].recorders)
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
    if trace := tracing.active.get():
        return Tensor(_trace_recv(trace, target, name))
    step = current_step(target._owner)
    with out_of_turn() as executor:
        with step.lock:
            if isinstance(sent := _match(step, target, name, Handle), Handle):
                return Tensor(sent)
            slot = issue("slot", target)
            step.channels.setdefault((target, name), deque()).append(
                EarlyRecv(slot, executor, WeakSet(recorders.get()))
            )
        received = issue("recv", target, slot)
    if executors.is_synchronous():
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


def _check_no_gradient_is_lost(value: Handle, name: str, saw_the_recv: Iterable[Recorder]) -> None:
    """They have taken the received tensor for a constant, and have not kept what was computed from it."""
    for recorder in saw_the_recv:
        if (isinstance(recorder, GradientTape) and value.id in recorder._tracked) or (
            isinstance(recorder, ForwardAccumulator) and value in recorder._tangents
        ):
            raise InvalidArgumentError(
                f"a gradient cannot reach the send of {name!r}, since its recv came first; "
                "send before the recv, or send stop_gradient(x)"
            )


def _trace_send(trace: tracing.Trace, value: Handle, name: str) -> None:
    device = value.device
    check_traceable_on(device, "send")
    unmatched = trace.channels.setdefault((device, name), [])
    if unmatched and isinstance(unmatched[0], WeakSet):
        _check_no_gradient_is_lost(value, name, unmatched[0])
        del unmatched[0]
    else:
        unmatched.append(value)
    action = partial(_send_now, device._owner)
    trace.add_action("send", action, [value], encode_attrs({"name": name, "device": str(device)}), [])


def _trace_recv(trace: tracing.Trace, device: Device, name: str) -> Handle:
    check_traceable_on(device, "recv")
    unmatched = trace.channels.setdefault((device, name), [])
    backlog = len(unmatched) if recorders.get() else None
    sent = unmatched.pop(0) if unmatched and isinstance(unmatched[0], Handle) else None
    if sent is None:
        unmatched.append(WeakSet(recorders.get()))
    spec = sent.spec if sent else UNKNOWN
    action = partial(_recv_now, device._owner, spec, sent and backlog)
    outputs = trace.add_action(
        "recv", action, [], encode_attrs({"name": name, "device": str(device)}), [(spec, device)]
    )
    if sent:
        record("recv", [sent], "", outputs, _BACK_TO_THE_SEND)
    return outputs[0]


def _send_now(owner: DeviceSet, handles: Sequence[Handle], attrs: str) -> list[Handle]:
    name, device = _address(owner, attrs)
    send(Tensor(handles[0]), name, device)
    return []


def _recv_now(owner: DeviceSet, spec: Spec, backlog: int | None, _: Sequence[Handle], attrs: str) -> list[Handle]:
    """`backlog` is how many sends must be waiting, if a traced gradient relies on which of them this takes."""
    name, device = _address(owner, attrs)
    channels = trace.channels if (trace := tracing.active.get()) else current_step(device._owner).channels
    if backlog and len(channels.get((device, name), ())) != backlog:
        raise InvalidArgumentError(
            f"the recv of {name!r} was differentiated as taking this function's own send, but other sends or recvs "
            "of that name were waiting; use another name, or call the function in a step of its own"
        )
    received = recv(name, device)._handle
    if spec is not UNKNOWN:
        check_foreseen(received, spec, f"the recv of {name!r} was traced after a send of")
    return [received]


def _address(owner: DeviceSet, attrs: str) -> tuple[str, Device]:
    """By name, since its worker may have been replaced."""
    address = decode_attrs(attrs)
    return address["name"], scopes.find_device(address["device"], owner)
