"""The real `covey web`, and a bare client for it."""

import contextlib
import http.client
import json
import signal
import subprocess
from urllib.parse import urlencode, urlsplit

from tests.cluster import COVEY, PATIENCE_S, clean_environment
from tests.host.machines import flat_machine

MARKUP = "<img src=x onerror=alert(1)><b>x</b>"
ESCAPES = "\x1b[31mred\x1b]0;title\x07\u202e"
ESCAPES_AS_TEXT = r"\x1b[31mred\x1b]0;title\x07\u202e"


def machine(root, sockets, cores, threads):
    """The options of a node with these CPUs, numbered as Linux does: every core's first thread first."""
    count = sockets * cores
    files = {}
    for cpu in range(count * threads):
        folder = f"sys/devices/system/cpu/cpu{cpu}/topology"
        files[f"{folder}/physical_package_id"] = str(cpu % count // cores)
        files[f"{folder}/core_cpus_list"] = ",".join(map(str, range(cpu % count, count * threads, count)))
    return ["--sysroot", flat_machine(root, count * threads, files), "--no-pin"]


class Web:
    def __init__(self, process):
        self.process = process
        self.link = process.stdout.readline().strip()
        assert self.link, process.stderr.read()
        self.port = urlsplit(self.link).port
        self.origin = f"http://127.0.0.1:{self.port}"
        self.token = self.link.partition("#token=")[2]
        self.session = None

    def request(self, method, path, secret=None, body=None, **headers):
        """Status, headers and body. It sends what the page would; a header that is None is left out."""
        usual = {"Authorization": f"Bearer {secret or self.session}"}
        usual |= {"Origin": self.origin} if method == "POST" else {}
        headers = usual | {name.replace("_", "-"): value for name, value in headers.items()}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, PATIENCE_S)) as connection:
            connection.request(method, path, body, {name: value for name, value in headers.items() if value})
            response = connection.getresponse()
            return response.status, response.headers, response.read()

    def sign_in(self):
        self.session = json.loads(self.request("POST", "/api/session", self.token)[2])["session"]
        return self

    def next_link(self):
        while "#token=" not in (line := self.process.stderr.readline()):
            assert line, "covey web has ended"
        return line.split()[-1]

    def ask(self, what, method="GET", status=200, **query):
        query = urlencode({name: value for name, value in query.items() if value is not None})
        found, _, body = self.request(method, f"/api/{what}?{query}")
        assert found == status, body
        return json.loads(body)


@contextlib.contextmanager
def serving(folder):
    """On leaving, it must stop cleanly, having printed no traceback."""
    environment = clean_environment() | {"COVEY_DIR": str(folder)}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COVEY, "web"], env=environment, text=True, **pipes) as process:
        try:
            yield Web(process)
            process.send_signal(signal.SIGINT)
            assert process.wait(PATIENCE_S) == 0
            assert [line for line in process.stderr if not line.startswith("covey: ")] == []
        finally:
            process.kill()
