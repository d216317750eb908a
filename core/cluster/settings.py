"""Reads and checks the environment. A variable that is empty counts as unset."""

import codecs
import math
import numbers
import os
import re

from eagermesh.core.cluster.addresses import as_ip
from eagermesh.core.errors import ConfigError
from eagermesh.core.system.memory import checked_limit

STARTUP_TIMEOUT_SECS = 600.0
CALL_TIMEOUT_SECS = 1800.0
HEARTBEAT_TIMEOUT_SECS = 30.0
MAX_TOKEN_BYTES = 4096
TLS_FILES = ("EAGERMESH_TLS_CA", "EAGERMESH_TLS_CERT", "EAGERMESH_TLS_KEY")


def variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def token() -> str | None:
    """The one that was given: EAGERMESH_TOKEN, or else the contents of the file that EAGERMESH_TOKEN_FILE names."""
    if text := variable("EAGERMESH_TOKEN"):
        return checked_token(text, "EAGERMESH_TOKEN")
    if path := variable("EAGERMESH_TOKEN_FILE"):
        return token_in_file(path, "EAGERMESH_TOKEN_FILE")
    return None


def token_in_file(path: str | os.PathLike[str], what: str) -> str:
    content = read_small_file(path, what, MAX_TOKEN_BYTES).removeprefix(codecs.BOM_UTF8)
    return checked_token(content.decode(errors="surrogateescape"), f"the token in {os.fspath(path)}")


def tls_is_on() -> bool:
    """Any one of its variables turns it on, so that half a configuration is an error and never plain text."""
    return tls_is_mutual() or any(map(variable, TLS_FILES))


def tls_is_mutual() -> bool:
    return _is_on("EAGERMESH_TLS_MUTUAL", "require clients' certificates")


def plaintext() -> bool:
    return _is_on("EAGERMESH_PLAINTEXT", "turn encryption off")


def timeout() -> float:
    return _seconds("EAGERMESH_TIMEOUT", CALL_TIMEOUT_SECS)


def heartbeat_timeout() -> float:
    return _seconds("EAGERMESH_HEARTBEAT_TIMEOUT", HEARTBEAT_TIMEOUT_SECS)


def memory_limit(given: int | str | None) -> int | None:
    """In bytes: the one given, or else EAGERMESH_MEMORY_LIMIT."""
    if given is not None:
        return checked_limit(given, "the memory limit")
    text = variable("EAGERMESH_MEMORY_LIMIT")
    return checked_limit(text, "EAGERMESH_MEMORY_LIMIT") if text else None


def mesh_ranks(default: int) -> int:
    return whole_number(variable("EAGERMESH_MESH_RANKS") or default, "EAGERMESH_MESH_RANKS", 1, 1 << 20)


def data_port() -> int:
    return whole_number(variable("EAGERMESH_DATA_PORT") or 0, "EAGERMESH_DATA_PORT", 0, 65535)


def metrics_port(rank: int) -> int | None:
    """EAGERMESH_METRICS_PORT plus a step for each rank."""
    if not (text := variable("EAGERMESH_METRICS_PORT")):
        return None
    step = whole_number(
        variable("EAGERMESH_METRICS_PORT_STEP") or 1, "EAGERMESH_METRICS_PORT_STEP", 0, 65534 // (rank or 1)
    )
    return whole_number(text, "EAGERMESH_METRICS_PORT (--metrics-port)", 1, 65535 - rank * step) + rank * step


def bind() -> str | None:
    """The IP address at which to listen, if it is not the one that peers dial."""
    text = variable("EAGERMESH_BIND")
    if text is None:
        return None
    if (ip := as_ip(text.strip("[]"))) is None:
        raise ConfigError(f"EAGERMESH_BIND is {text!r}; use an IP address of this machine with no port, or 0.0.0.0")
    return str(ip)


def tf_config() -> str | None:
    text = variable("TF_CONFIG")
    return None if text == "{}" else text  # TensorFlow's way to say that there is no cluster


def checked_token(value: object, field: str) -> str:
    """Never quotes the value, which is a secret even when it is malformed."""
    text = value.strip() if isinstance(value, str) else ""
    if not text or not text.isprintable() or len(text.encode()) > MAX_TOKEN_BYTES:
        raise ConfigError(f"{field} must be one line of UTF-8 text, of 1 to {MAX_TOKEN_BYTES} bytes")
    return text


def switch(value: object, field: str) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{field} is {value!r:.80}; use True or False")
    return value


def whole_number(value: object, field: str, lowest: int, highest: int) -> int:
    """Accepts an integer, or one written as text."""
    number = int(value) if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,18}\s*", value) else value
    if isinstance(number, bool) or not isinstance(number, numbers.Integral) or not lowest <= int(number) <= highest:
        raise ConfigError(f"{field} is {value!r}; use a whole number from {lowest} to {highest}")
    return int(number)


def read_small_file(path: str | os.PathLike[str], what: str, max_bytes: int) -> bytes:
    try:
        with open(os.fspath(path), "rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {what} {os.fspath(path)}: {error.strerror}") from None
    if len(content) > max_bytes:
        raise ConfigError(f"{what} {os.fspath(path)} is past the limit of {max_bytes} bytes; is it the right file?")
    return content


def _is_on(name: str, effect: str) -> bool:
    text = variable(name) or "0"
    if text.lower() not in ("0", "1", "false", "true"):
        raise ConfigError(f"{name} is {text!r}; use 1 to {effect}, or 0")
    return text.lower() in ("1", "true")


def _seconds(name: str, default: float) -> float:
    text = variable(name)
    try:
        seconds = default if text is None else float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ConfigError(f"{name} is {text!r}; use a number of seconds above zero, such as {default:g}, or inf")
    return seconds
