"""Which request gets which answer."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from importlib import resources

from ...protocol.errors import CoveyError
from ..aio import AsyncCluster
from .answers import Answers, Query
from .door import Door, is_from_elsewhere, is_misdirected
from .http import Request, Response, Server, as_json, refusal
from .watch import Watch

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_STATUSES = {"usage": 400, "denied": 403, "not_found": 404, "refused": 409, "unavailable": 503}
_LOOK_S = 8.0  # A browser has only six connections, so none may wait out a long outage.
_NO_SESSION = "this link was used already, or is of an earlier `covey web`; open the one it printed last"


def _page_files() -> dict[str, Response]:
    files = {
        f"/{file.name}": Response(file.read_bytes(), f"{kind}; charset=utf-8")
        for file in (resources.files(__name__.rpartition(".")[0]) / "page").iterdir()
        if (kind := _TYPES.get(file.name.rpartition(".")[2]))
    }
    return files | {"/": files["/index.html"]}


class Site:
    def __init__(self, door: Door) -> None:
        self._door = door
        self._files = _page_files()
        self._cluster = AsyncCluster()
        self._watch = Watch(self._cluster)
        answers = Answers(self._cluster, self._watch)
        self._routes: dict[tuple[str, str], Callable[[Query], Awaitable[object]]] = {
            ("GET", "/api/cluster"): answers.cluster,
            ("GET", "/api/node"): answers.node,
            ("GET", "/api/events"): answers.events,
            ("GET", "/api/jobs"): answers.jobs,
            ("GET", "/api/job"): answers.job,
            ("GET", "/api/log"): answers.log,
            ("POST", "/api/control"): answers.control,
        }

    async def serve(self, listening: socket.socket) -> None:
        async with self._cluster, asyncio.TaskGroup() as group:
            group.create_task(self._watch.run())
            group.create_task(Server(self._respond).serve(listening))

    async def _respond(self, request: Request) -> Response:
        if is_misdirected(request):
            return refusal(421, "this page is served as 127.0.0.1 or localhost only")
        if request.method in ("GET", "HEAD") and request.path in self._files:
            return self._files[request.path]  # They hold nothing about the cluster.
        if is_from_elsewhere(request):
            return refusal(403, "only covey's own page may ask this")
        if (request.method, request.path) == ("POST", "/api/session"):
            session = self._door.sign_in(request)
            return as_json({"session": session}) if session else refusal(401, _NO_SESSION)
        if not (answer := self._routes.get((request.method, request.path))):
            return refusal(404, "there is no such page")
        if not self._door.admits(request):
            return refusal(401, _NO_SESSION)
        try:
            async with asyncio.timeout(_LOOK_S if request.method == "GET" else None):
                return as_json(await answer(Query(request.query)))
        except CoveyError as error:
            return refusal(_STATUSES.get(error.kind, 502), str(error))
        except TimeoutError:
            return refusal(503, f"the cluster has not answered for {_LOOK_S:.0f} s; still trying")
