"""One task's server: its control plane, its data listener and the services on them."""

import asyncio
import atexit
import contextlib
import logging
import threading
from typing import Self

from eagermesh.collectives.mesh import Mesh
from eagermesh.core.cluster import settings, tokens
from eagermesh.core.cluster.addresses import is_loopback, join_address, split_address
from eagermesh.core.cluster.config import as_config, limit_threads
from eagermesh.core.cluster.spec import ServerDef
from eagermesh.core.errors import AbortedError, ConfigError
from eagermesh.core.internal import Internal
from eagermesh.core.ops.site import Site
from eagermesh.core.storage.paths import NOWHERE, PathLike, Root, as_root
from eagermesh.core.system import forking
from eagermesh.links.connector import Connector
from eagermesh.links.link import Card
from eagermesh.links.listener import Listener
from eagermesh.links.transports.registry import transport_setting
from eagermesh.server.membership.coordination import CoordinationService
from eagermesh.server.membership.elections import ElectionService
from eagermesh.server.observe.profiles import ProfileService
from eagermesh.server.observe.records import task_recorded
from eagermesh.server.observe.status import StatusService
from eagermesh.server.rpc.liveness import LivenessService
from eagermesh.server.rpc.server import RpcServer, own_ip
from eagermesh.server.rpc.tunnels import Tunnels, TunnelService
from eagermesh.server.store.service import StoreService
from eagermesh.server.worker.memory import MemoryLimit
from eagermesh.server.worker.service import EagerService

log = logging.getLogger("eagermesh")

SHORT_TOKEN_CHARACTERS = 16


class ServerParts(Internal):
    """What our other modules use of a server."""

    server_def: ServerDef
    task: str
    token: str | None
    bind: str | None
    heartbeat_timeout: float
    coordination: CoordinationService
    # The rest exist once it has started.
    loop: asyncio.AbstractEventLoop
    listener: Listener
    connector: Connector
    card: Card
    mesh: Mesh
    site: Site
    limit: MemoryLimit | None
    elections: ElectionService
    profiles: ProfileService
    store: StoreService

    _inherited = False

    def after_fork(self) -> None:
        self._inherited = True


class Server(ServerParts):
    """Serves one task of a cluster, at that task's address alone unless EAGERMESH_BIND gives another.

    `token` defaults to EAGERMESH_TOKEN, and then to the user's own, or with `insecure` to none.
    Beyond loopback it encrypts, unless EAGERMESH_PLAINTEXT is 1.
    `memory_limit`, in bytes or as text such as "4G", caps its tensors, and defaults to EAGERMESH_MEMORY_LIMIT.
    Clients can have it write and read checkpoints only under `checkpoint_root`, a directory or a URL,
    and load and save data only under `data_root`, which defaults to that.
    With `allow_code`, clients can have it run any function, through `map_shards`.
    """

    def __init__(
        self,
        server_def: ServerDef,
        *,
        token: str | None = None,
        insecure: bool = False,
        memory_limit: int | str | None = None,
        checkpoint_root: PathLike | Root | None = None,
        data_root: PathLike | Root | None = None,
        allow_code: bool = False,
    ) -> None:
        if not isinstance(server_def, ServerDef):
            raise ConfigError(f"expected a ServerDef(cluster, job_name, task_index), not {type(server_def).__name__}")
        self.server_def = server_def
        self.task = server_def.task
        self._address = server_def.address
        self._config = as_config(server_def.config)
        given = settings.token() if token is None else settings.checked_token(token, "the token")
        self.token = given or (None if insecure else tokens.user_token())
        self._memory_limit = settings.memory_limit(memory_limit)
        self._checkpoint_root = as_root(checkpoint_root, NOWHERE)
        self._data_root = as_root(data_root, self._checkpoint_root, "data")
        self._allows_code = settings.switch(allow_code, "allow_code")
        if allow_code and insecure:
            raise ConfigError("--allow-code with --insecure could let anyone run code here; leave one of them out")
        self.heartbeat_timeout = settings.heartbeat_timeout()
        self._data_port = settings.data_port()
        self._metrics_port = settings.metrics_port(list(server_def.cluster.tasks).index(self.task))
        self.bind = settings.bind()
        self._transport = transport_setting()
        self._spans_hosts = len({split_address(address)[0] for address in server_def.cluster.tasks.values()}) > 1
        self.coordination = CoordinationService()
        self._lock = threading.RLock()  # a signal handler may call stop()
        self._running: contextlib.ExitStack | None = None
        self._stopped = threading.Event()

    @property
    def address(self) -> str:
        """As host:port. Once the server has started, port 0 is replaced by the real one."""
        return self._address

    def start(self) -> None:
        """Returns once the server answers. Does nothing if it is running."""
        self._refuse_if_inherited()
        with self._lock:
            if self._stopped.is_set():
                raise AbortedError(f"the server of {self.task} has stopped; make a new Server")
            if self._running is None:
                with contextlib.ExitStack() as parts:
                    self._start(parts)
                    self._running = parts.pop_all()

    def stop(self) -> None:
        """Ends its groups, contexts and calls, and frees its ports. In a forked child it does nothing."""
        if self._inherited:
            return
        with self._lock:
            parts, self._running = self._running, None
            try:
                if parts:
                    parts.close()
            finally:
                self._stopped.set()

    def join(self) -> None:
        """Waits until the server is stopped."""
        self._refuse_if_inherited()
        with self._lock:
            if self._running is None and not self._stopped.is_set():
                raise AbortedError(f"the server of {self.task} has not started; call start() before join()")
        while not self._stopped.wait(1):  # a signal that another thread took is handled only between waits
            pass

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<Server {self.task} at {self._address}>"

    def _start(self, parts: contextlib.ExitStack) -> None:
        """Parts stop in the reverse order, so groups say goodbye before peers can find the server gone."""
        host, port = split_address(self._address)
        ip = own_ip(self._address, self.bind)
        if self._allows_code and not is_loopback(ip) and settings.plaintext():
            raise ConfigError(
                f"--allow-code with --plaintext is refused on {ip}, since whoever can change the traffic could run "
                "code here; leave one of them out, or give the worker a loopback address"
            )
        if is_loopback(ip) and not is_loopback(host) and self._spans_hosts and not self.bind:
            log.warning("%s resolves to %s here, which other machines cannot reach; set EAGERMESH_BIND", host, ip)
        if self._metrics_port:
            from eagermesh.server.observe.metrics import metrics_served

            parts.enter_context(metrics_served(self.task, ip, self._metrics_port))
        parts.callback(limit_threads(self._config))
        rpc_server = self._rpc_server = RpcServer(ip, port, self.token)
        parts.callback(rpc_server.close)
        if rpc_server.tls and rpc_server.tls.is_from_token and self.token and len(self.token) < SHORT_TOKEN_CHARACTERS:
            log.warning(
                "the token of %s is short, and whoever can connect to it can test guesses offline; "
                "use a long random one, such as the output of `openssl rand -hex 32`",
                self.task,
            )
        self.loop = rpc_server.loop
        flushing = parts.enter_context(contextlib.ExitStack())  # once the listener's handlers have had their say
        data_port = None if self._transport == "grpc" else self._data_port
        self.listener = Listener(ip, self.token, data_port, rpc_server.tls)
        parts.callback(self.listener.close)
        tunnels = Tunnels(self.token, self.listener.incarnation)
        tunnels.start()
        flushing.callback(tunnels.close, flush=True)
        self.connector = Connector(self.token, self._transport, tunnels, rpc_server.encryption)
        self.card = Card(join_address(host, rpc_server.port), self.listener.port, self.listener.incarnation)
        self.mesh = Mesh(self.listener, self.connector, tunnels)
        self.elections = self.mesh.elections = ElectionService(
            self.loop, self.card.incarnation, self.token, self.heartbeat_timeout, self.mesh.stop_forming
        )
        self._address = self.card.address
        self.site = Site(
            self.task, checkpoint_root=self._checkpoint_root, data_root=self._data_root, allows_code=self._allows_code
        )
        self.limit = MemoryLimit(self._memory_limit) if self._memory_limit else None
        self.profiles = ProfileService(self.listener)
        eager = EagerService(self.site, self.card, self.listener, self.connector, self.mesh, self.limit)
        parts.callback(eager.close)
        parts.callback(self.mesh.close)
        self.store = StoreService(self.loop, self.mesh, self.card.incarnation, self.token, self.heartbeat_timeout)
        self.mesh.job = self.store
        parts.callback(self.store.close)
        rpc_server.serve(
            {
                "eagermesh.v1.Coordination": self.coordination.add_to,
                "eagermesh.v1.Eager": eager.add_to,
                "eagermesh.v1.Election": self.elections.add_to,
                "eagermesh.v1.Liveness": LivenessService(self.card.incarnation).add_to,
                "eagermesh.v1.Status": StatusService(
                    self.server_def, self._address, self.mesh, eager, self.site
                ).add_to,
                "eagermesh.v1.Store": self.store.add_to,
                "eagermesh.v1.Tunnel": TunnelService(tunnels, self.listener).add_to,
            }
        )
        parts.enter_context(task_recorded(self.task, self._address, self.token))
        forking.disable_in_child(self)
        atexit.register(self.stop)
        parts.callback(atexit.unregister, self.stop)

    def _refuse_if_inherited(self) -> None:
        if self._inherited:
            raise forking.inherited_error("Server")
