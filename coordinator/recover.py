"""`python -m covey.coordinator.recover [BACKUP]`, which `coveyd recover` runs while the node is stopped."""

import json
import os
import shutil
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

import msgspec

from ..protocol.errors import CoveyError, ProtocolError, UsageError
from ..protocol.framing import Frames
from ..protocol.launch import Launch
from .jobs import checkpoint, commands, integrity
from .jobs.checkpoint import DamagedError
from .jobs.history import History
from .jobs.store import Store, connect
from .jobs.table import Table
from .ledger import engines
from .storage import FILE_NAME, install, move
from .vault import Vault


def recover(launch: Launch, backup: Path | None) -> dict[str, str | int]:
    """Work on a copy, so that a source that is refused changes nothing."""
    folder = Path(launch.folder)
    folder.mkdir(0o700, exist_ok=True)
    path, draft, snapshot = folder / FILE_NAME, folder / "recovering.sqlite", folder / "recovered.sqlite"
    source = backup or path
    try:
        for leftover in draft, snapshot:
            install(None, leftover)
        _copy(source, draft, in_use=backup is None)
        with closing(connect(draft)) as database:
            dropped = integrity.salvage(database)
            integrity.verify(database)
            head = Store(database, "").head()
            store = Store(database, head.cluster_id if head else launch.cluster_id)
            table, index = store.load()
            launch = msgspec.structs.replace(launch, cluster_id=store.cluster_id)
            for at, entry in [] if backup else engines.unapplied(launch, index):
                table.replay(entry)
                index = at
            if not table.summary.cluster.founded:
                raise UsageError(f"{source} holds no cluster; recover on a voter, or --from a backup")
            _check_key(
                [*table.environments.values(), *History(database).any_environments()], launch.key, source
            )
            held = hold_everything(table, time.time())
            saved = checkpoint.cut(table)
            saved.index = index
            store.save(saved)
            store.export(snapshot)
        move(path, former := folder / "jobs.sqlite.before-recovery")
        try:
            install(draft, path)
            term = engines.recover(launch, index, snapshot, time.time(), table.summary.last_grant)
        except BaseException:
            move(former, path)  # the old ledger goes on, and only the old table fits it
            raise
    except DamagedError as error:
        raise UsageError(f"{source} is damaged or is no covey backup ({error}); use another") from None
    finally:
        for leftover in draft, snapshot:
            install(None, leftover)
    summary = f"recovered {table.summary.last_job} job(s); {held} unfinished are held until `covey release`"
    if dropped:
        summary += f"\n{dropped} finished job(s) were damaged in {source}, and are dropped from the history"
    return {"cluster_id": store.cluster_id, "term": term, "summary": summary}


def _copy(source: Path, draft: Path, in_use: bool) -> None:
    if in_use and not source.exists():
        raise UsageError("this node has no ledger; recover on a node that was a voter, or --from a backup")
    shutil.copyfile(source, draft)
    if in_use and (log := Path(f"{source}-wal")).exists():
        shutil.copyfile(log, f"{draft}-wal")


def _check_key(environments: list[bytes], key: bytes, source: Path) -> None:
    try:
        for sealed in environments[:1]:
            Vault(key).open(sealed)
    except ProtocolError:
        raise UsageError(
            f"{source} was sealed with another cluster key; pass that one with --key-file"
        ) from None


def hold_everything(table: Table, now: float) -> int:
    """What looks queued here may have run since, so its owner decides."""
    table.time = now
    unfinished = [job.progress for job in table.jobs.values() if job.progress.unfinished]
    for progress in unfinished:
        table.apply(commands.Steer(progress.id, "hold", 0, progress.tasks.size))
    table.note("recovered", f"the ledger was recovered, and {len(unfinished)} unfinished job(s) are held")
    return len(unfinished)


def main() -> None:
    os.umask(0o077)
    frames = Frames()
    frames.feed(sys.stdin.buffer.read())
    launch = msgspec.msgpack.decode(frames.pop() or b"", type=Launch)
    try:
        print(json.dumps(recover(launch, Path(sys.argv[1]) if sys.argv[1:] else None)))
    except (CoveyError, OSError, sqlite3.Error) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
