"""One client's stream: reads output and passes on input, as `protocol/streams.py` describes."""

import asyncio
import contextlib

import msgspec

from ...protocol.channel import Channel
from ...protocol.errors import CoveyError, DeniedError, NotFoundError, ProtocolError, RefusedError
from ...protocol.local import Caller
from ...protocol.streams import Broken, End, Input, Output, Read, Resize, Taken, ToStream
from .output import Log, Logs

_MESSAGE_BYTES = 4 << 20
_UNANSWERED_BYTES = 16 << 20
_UNANSWERED_REQUESTS = 20_000
_ATTENDED_JOBS = 1_000
_decoder: msgspec.msgpack.Decoder[ToStream] = msgspec.msgpack.Decoder(ToStream)


class Stream:
    def __init__(self, logs: Logs, caller: Caller, channel: Channel) -> None:
        self._logs = logs
        self._caller = caller
        self._channel = channel
        self._reads: asyncio.Queue[Read] = asyncio.Queue()
        self._inputs: asyncio.Queue[Input] = asyncio.Queue()
        self._input_bytes = 0
        self._attended: dict[str, Log] = {}
        self._attendance = contextlib.ExitStack()

    async def serve(self) -> None:
        """Until the client leaves, or sends what it may not."""
        with self._attendance:
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._answer_reads())
                    group.create_task(self._answer_inputs())
                    await self._receive()
            except* CoveyError as refusals:
                if isinstance(error := refusals.exceptions[0], CoveyError):
                    self._channel.send(Broken(error.kind, str(error)))
            except* OSError:
                pass

    async def _receive(self) -> None:
        while True:
            request = await self._channel.receive(_decoder, _MESSAGE_BYTES)
            if len(request.key) > 255:
                raise NotFoundError("that is not the key of a job")
            if isinstance(request, Read):
                self._reads.put_nowait(request)
            elif isinstance(request, Input):
                self._input_bytes += len(request.data)
                self._inputs.put_nowait(request)
            else:
                self._resize(request)
            waiting = self._reads.qsize() + self._inputs.qsize()
            if waiting > _UNANSWERED_REQUESTS or self._input_bytes > _UNANSWERED_BYTES:
                raise RefusedError("too much was sent on a stream at once; wait for the answers")

    def _attend(self, key: str) -> Log:
        if key not in self._attended:
            if len(self._attended) >= _ATTENDED_JOBS:
                raise RefusedError(f"one stream can attend to {_ATTENDED_JOBS} jobs; open another")
            with self._logs.using(key) as job:  # Attending keeps the file open, and safe from the sweep.
                self._check_rights(job.owner)
            self._attended[key] = self._attendance.enter_context(self._logs.attending(key, self._caller))
        return self._attended[key]

    def _check_rights(self, owner: str | None) -> None:
        if owner is not None and owner != self._caller.user and not self._caller.root:
            raise DeniedError(f"this job belongs to {owner}; only they and root may use its input and output")

    async def _answer_reads(self) -> None:
        while True:
            request = await self._reads.get()
            try:
                if request.consume:
                    self._attend(request.key)
                with self._logs.using(request.key) as job:
                    await self._read(job, request)
                self._channel.send(End())
            except CoveyError as error:
                self._channel.send(Broken(error.kind, str(error)))
            except OSError as error:
                self._channel.send(Broken("error", f"the node cannot read this output: {error.strerror}"))
            await self._channel.drain()

    async def _read(self, job: Log, request: Read) -> None:
        cursor, missing = request.cursor, None
        until = job.end if request.until is None else request.until
        if cursor < 0:
            raise ProtocolError("a cursor cannot be negative")
        while True:
            owner, failure = self._logs.failures.get(job.key, (job.owner, None))
            self._check_rights(owner)
            if request.consume and owner is not None:
                self._logs.consume(job, min(cursor, job.end))
            end = job.end if request.follow else min(until, job.end)
            if job.file and cursor < end:
                if cursor < job.file.floor:
                    raise NotFoundError("its node no longer keeps this output: it was old, or over the limit")
                block = job.file.read(request, cursor, end)
                cursor, missing = block.cursor, missing or block.missing
                self._channel.send(Output(block.pieces, cursor))
                await self._channel.drain()
                await asyncio.sleep(0)
                if missing and request.follow:
                    raise NotFoundError(missing)
            elif missing or failure:
                raise NotFoundError(missing or failure)
            elif max(cursor, 0 if request.follow else until) > job.end:
                raise NotFoundError("its node no longer has this output: it was old, or lost in a crash")
            elif request.follow:
                await job.changed()
            else:
                return

    def _resize(self, request: Resize) -> None:
        job = self._attend(request.key)
        self._check_rights(job.owner)
        if not (0 <= request.rows <= 0xFFFF and 0 <= request.columns <= 0xFFFF):
            raise ProtocolError("a terminal has at most 65535 rows and columns")
        job.window = self._caller, request
        if job.takes_input:
            self._logs.writers.feed(job.key, request)

    async def _answer_inputs(self) -> None:
        while True:
            request = await self._inputs.get()
            self._channel.send(await self._give(self._attend(request.key), request))
            self._input_bytes -= len(request.data)
            await self._channel.drain()

    async def _give(self, job: Log, request: Input) -> Taken:
        """The shepherd skips what it has, so sending again after any doubt is safe."""
        while True:
            self._check_rights(job.owner)
            if job.fed.closed:
                return Taken(job.fed.offset, True)
            if not job.takes_input:
                await job.changed()
                continue
            self._logs.writers.feed(job.key, request)
            before = job.fed
            while job.fed is before:
                await job.changed()
            if job.takes_input and not job.fed.closed:
                if job.fed.offset < request.offset:
                    raise ProtocolError(
                        f"input from byte {request.offset} came, but byte {job.fed.offset} is next"
                    )
                if job.fed.offset >= request.offset + len(request.data) and not request.end:
                    return Taken(job.fed.offset, False)
