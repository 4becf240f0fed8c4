"""Who may come in. No I/O.

Every local user can reach a loopback port, and so can every page in the user's browser. The link's token buys
one session, whose secret the page sends in a header. It is no cookie, since a browser would hand that to
every other port on localhost.
"""

import re
import secrets
from collections import deque
from collections.abc import Callable

from .http import Request

SESSIONS = 64
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?")  # a tunnel may use any port


def is_misdirected(request: Request) -> bool:
    """A site whose name was made to resolve to loopback still sends that name."""
    return not _OWN_HOST.fullmatch(request.headers.get("host", "").lower())


def is_from_elsewhere(request: Request) -> bool:
    own = f"http://{request.headers['host']}"
    origin = request.headers.get("origin", own if request.method == "GET" else None)
    return origin != own or request.headers.get("sec-fetch-site", "same-origin") != "same-origin"


def _presents(request: Request, secret: str) -> bool:
    given = request.headers.get("authorization", "")
    return secrets.compare_digest(given.encode(), f"Bearer {secret}".encode())


class Door:
    def __init__(self, on_new_token: Callable[[str], None]) -> None:
        self.token = secrets.token_urlsafe(24)
        self._on_new_token = on_new_token
        self._sessions: deque[str] = deque(maxlen=SESSIONS)

    def sign_in(self, request: Request) -> str | None:
        if not _presents(request, self.token):
            return None
        self.token = secrets.token_urlsafe(24)
        self._sessions.append(secrets.token_urlsafe(32))
        self._on_new_token(self.token)
        return self._sessions[-1]

    def admits(self, request: Request) -> bool:
        return any(_presents(request, session) for session in self._sessions)
