"""The deterministic job table: commands in, nothing else."""

from collections.abc import Iterable

import msgspec

from ...protocol import items
from ...protocol.job import JobSpec
from . import attempts, cells, commands, indexes, steering
from .commands import Command
from .ranges import Ranges
from .records import Job, Progress
from .state import State

decode_progress = msgspec.msgpack.Decoder(Progress).decode


def parts_of(spec: JobSpec, targets: int) -> indexes.Parts:
    if spec.array:
        return spec.array
    if spec.items or spec.each_node:
        return ((1, items.count(spec.items) or targets, 1),)
    return ((0, spec.gang or 1, 1),)


class Table(State):
    def replay(self, data: bytes) -> None:
        entry = commands.decode(data)
        self.time = entry.time
        for command in entry.commands:
            self.apply(command)
        self.to_stop.clear()

    def apply(self, command: Command) -> Iterable[Job]:
        """Gives the jobs that changed."""
        match command:
            case commands.Record():
                attempts.record(self, command)
            case commands.Assign():
                attempts.assign(self, command)
            case commands.Add():
                self._add(command)
            case commands.Steer(job, action, start, stop, text):
                steering.steer(self, self.jobs[job], action, start, stop, text)
            case commands.Wake(job, until):
                steering.wake(self, self.jobs[job], until)
            case commands.Revive():
                self._revive(command)
            case commands.Open(job):
                for grant in self.jobs[job].grants.values():
                    grant.gated, grant.since = False, self.time
                    self.unsaved.grants.add(grant.id)
            case commands.Disband(job):
                attempts.disband(self, self.jobs[job])
            case commands.Lose(grant):
                attempts.lose(self, self.grants[grant])
            case commands.Evict(grant, reason):
                attempts.evict(self, self.grants[grant], reason)
            case commands.SetCluster(cluster):
                self.summary.cluster = cluster
            case commands.SetNode(node):
                self.nodes[node.info.id] = node
                self.unsaved.nodes.add(node.info.id)
            case commands.DropNode(node):
                del self.nodes[node]
                self.grants_on.pop(node, None)
                self.unsaved.nodes.add(node)
            case commands.Note(kind, text, node):
                self.note(kind, text, node=node)
        # A revived job is settled until the command after it.
        return () if isinstance(command, commands.Revive) else self._conclude()

    def _add(self, command: commands.Add) -> None:
        spec = command.spec
        parts = parts_of(spec, len(command.targets))
        size, state = indexes.size(parts), cells.HELD if spec.held else cells.QUEUED
        tally = [0] * len(cells.NAMES)
        tally[state] = size
        progress = Progress(
            command.job,
            command.key,
            command.user,
            spec.name,
            spec.priority,
            parts,
            command.digest,
            self.time,
            Ranges(size, [0], [state | cells.HOLD * spec.held]),
            tally,
            command.targets,
            command.waiting_for,
            spec.held,
        )
        self.summary.tally[state] += size
        self.summary.last_job = command.job
        self._enter(Job(spec, progress), command.environment)
        self.note(
            "submitted", f"job {command.job} ({spec.name}) was submitted by {command.user}", command.job
        )

    def _revive(self, command: commands.Revive) -> None:
        job = Job(command.spec, decode_progress(command.progress))
        if earlier := self.retired.pop(job.progress.id, None):
            job.fresh = earlier.fresh
        self._enter(job, command.environment)

    def _enter(self, job: Job, environment: bytes | None) -> None:
        self.admit(job, environment)
        if environment is not None:
            self.unsaved.environments[job.progress.environment] = environment
        self.unsaved.specs.add(job.progress.id)
        self.touch(job)

    def _conclude(self) -> Iterable[Job]:
        """End the jobs that have nothing left, and pass that on to those that wait for them."""
        changed: dict[int, Job] = {}
        while self.touched:
            job_id, job = self.touched.popitem()
            changed[job_id] = job
            progress = job.progress
            if progress.gang_again:
                attempts.regroup(self, job)
            if progress.unfinished:
                progress.ended = None
            elif job_id in self.jobs:
                if progress.ended is None or progress.concluded:
                    progress.ended = self.time
                    state = progress.final_state
                    self.note(state, f"job {job_id} ({progress.name}) ended: {state}", job_id)
                if progress.concluded:
                    self._settle(job)
        return changed.values()

    def _settle(self, job: Job) -> None:
        progress = job.progress
        for grant in list(job.grants.values()):
            attempts.disown(self, job, grant)
        progress.backoff.clear()
        if progress.waiting_for:
            self.wait_for(progress, ())
        self.retire(job)
        for waiter_id in self.dependents.pop(progress.id, ()):
            waiter = self.jobs.get(waiter_id)
            if waiter is None or progress.id not in waiter.progress.waiting_for:
                continue
            waiter.progress.waiting_for = tuple(id for id in waiter.progress.waiting_for if id != progress.id)
            self.touch(waiter)
            if reason := broken_dependency(waiter.spec, progress):
                steering.steer(self, waiter, "cancel", 0, waiter.progress.tasks.size, reason)


def broken_dependency(spec: JobSpec, concluded: Progress) -> str | None:
    if concluded.id in spec.after_ok and concluded.final_state != "succeeded":
        return (
            f"it was to run after job {concluded.id} succeeded, and that job ended as {concluded.final_state}"
        )
    return None
