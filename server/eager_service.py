"""The worker's side of remote ops."""

from typing import TYPE_CHECKING

import grpc

if TYPE_CHECKING:
    from eagermesh.server.server import Server


class EagerService:
    def __init__(self, server: "Server") -> None:
        self._server = server

    def add_to(self, grpc_server: grpc.aio.Server) -> None:
        """There are no calls to serve yet."""

    def close(self) -> None:
        """There are no contexts to free yet."""
