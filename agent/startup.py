"""`coveyd run` and `coveyd inspect`: from a configuration to a node."""

import contextlib
import gc
import json
import logging
import os
import resource
import sys
import time

import uvloop

from ..protocol.heap import return_large_blocks
from ..protocol.heartbeat import Heartbeat, flatten, name_hash
from ..protocol.node import NodeInfo, Offer
from . import keyfile
from .config import Config
from .daemon import Daemon
from .folder import Folder
from .gateway import user_name
from .gossip.jar import jar_digest
from .host.monitor import Host
from .host.offer import build_offer

_OPEN_FILES = 65_536


def offer(config: Config) -> Offer:
    return build_offer(
        cpuset=str(config.cpuset) if config.cpuset else None,
        memory=None if config.memory is None else int(config.memory),
        labels=map(str, config.label),
        resources=map(str, config.resource),
        sysroot=config.sysroot,
        only_user=user_name(os.geteuid()) if os.geteuid() else None,
    )


def inspect(config: Config) -> str:
    offered, digest, now = offer(config), jar_digest(config.jar), time.time()
    disk = next(path for path in (config.dir, *config.dir.parents) if os.path.isdir(path))
    worker = config.role == "worker"
    heartbeat = Heartbeat(
        started=now,
        time=now,
        cluster_hash=name_hash(config.cluster).hex(),
        jar_digest=digest,
        client=not worker,
        watchdog_client=config.role == "watchdog",
        vitals=Host(offered, disk, sysroot=config.sysroot, runs_tasks=worker).vitals(),
    )
    report = {
        "topology": offered.topology.sockets,
        "cpu_level": offered.cpu_level,
        "jar_digest": digest,
        "heartbeat": flatten(heartbeat),
        "name": config.name,
        "cpus": offered.cpus,
        "memory_bytes": offered.memory,
        "gpus": offered.gpus,
        "labels": dict(offered.labels),
        "resources": dict(offered.resources),
    }
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in report.items())
    return "{\n" + ",\n".join(lines) + "\n}"


def run(config: Config, own_keeper: bool) -> None:
    config.check()
    key = keyfile.read(config.required_key_file)
    offered, digest = offer(config), jar_digest(config.jar)
    folder = Folder(config.dir)
    _start_logging()
    _allow_many_files()
    return_large_blocks()
    os.chdir("/")  # Holds no mount busy. Every path of the configuration is absolute.
    info = NodeInfo(
        folder.state.node, config.name, config.role, digest, offered, config.may_vote, config.skip_jar_check
    )

    async def serve() -> None:
        daemon = Daemon(config, key, folder, info, own_keeper)
        gc.freeze()  # What was imported lives for ever, so no collection need look at it.
        await daemon.run()

    uvloop.run(serve())


class _JournalFormatter(logging.Formatter):
    """The journal adds the time, and reads a priority from the start of each line."""

    def format(self, record: logging.LogRecord) -> str:
        priority = 3 if record.levelno >= logging.ERROR else 4 if record.levelno >= logging.WARNING else 6
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).splitlines())


def _start_logging() -> None:
    handler, stream = logging.StreamHandler(), os.fstat(sys.stderr.fileno())
    if os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}":
        handler.setFormatter(_JournalFormatter())
    logging.basicConfig(
        level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", handlers=[handler]
    )


def _allow_many_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
