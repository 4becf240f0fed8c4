"""`scrape.py page|time|rested|connect HOST PORT`: a program, so that it can run in a host's namespace."""

import contextlib
import http.client
import socket
import statistics
import sys
import time
import timeit


def page(host: str, port: int) -> bytes:
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=30)) as connection:
        connection.request("GET", "/metrics")
        reply = connection.getresponse()
        if reply.status != 200:
            raise RuntimeError(f"/metrics answered {reply.status}")
        return reply.read()


def main(what: str, host: str, port: int) -> None:
    if what == "page":
        sys.stdout.buffer.write(page(host, port))
    elif what == "time":  # as the peers' script does it, with a new connection each time
        print(1000 * statistics.median(timeit.repeat(lambda: page(host, port), repeat=101, number=1)[1:]))
    elif what == "rested":
        samples = timeit.repeat(lambda: page(host, port), lambda: time.sleep(0.02), repeat=31, number=1)
        print(1000 * statistics.median(samples))
    else:
        print(1000 * min(timeit.repeat(lambda: socket.create_connection((host, port)).close(), number=1)))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
