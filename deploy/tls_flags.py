"""The flags of encryption, defined once. Each sets its variable, which the command's processes inherit."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any

import typer

_FILES = {
    "tls_cert": "This process's certificate chain, in PEM.",
    "tls_key": "Its private key, if that is in another file.",
    "tls_ca": "The authorities to trust. Encrypts with certificate files, in place of the token.",
}
_SWITCHES = {
    "tls_mutual": "Require a certificate of whoever connects.",
    "plaintext": "Do not encrypt, on a network that you trust. Both sides need it.",
}
_PARAMETERS = [
    *(
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[str | None, typer.Option(metavar="FILE", help=text)],
        )
        for name, text in _FILES.items()
    ),
    *(
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=False,
            annotation=Annotated[bool, typer.Option(f"--{name.replace('_', '-')}", help=text)],
        )
        for name, text in _SWITCHES.items()
    ),
]


def with_tls_flags(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def flagged(**arguments: Any) -> None:
        from eagermesh.core.cluster.encryption import Encryption

        for name in _FILES:
            if (path := arguments.pop(name)) is not None:  # even an empty one, which must not leave TLS off
                os.environ[f"EAGERMESH_{name.upper()}"] = os.path.abspath(path)
        for name in _SWITCHES:
            if arguments.pop(name):
                os.environ[f"EAGERMESH_{name.upper()}"] = "1"
        Encryption.configured(None)  # so that a mistake is one line, and not a traceback from each task
        command(**arguments)

    signature = inspect.signature(command)
    vars(flagged)["__signature__"] = signature.replace(parameters=[*signature.parameters.values(), *_PARAMETERS])
    flagged.__annotations__ = command.__annotations__ | {each.name: each.annotation for each in _PARAMETERS}
    return flagged
