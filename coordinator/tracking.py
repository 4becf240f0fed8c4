"""Follows grants on their nodes: takes in reports, and sends what the table wants stopped or started."""

from collections.abc import Hashable

from msgspec.structs import replace

from ..protocol import grants
from ..protocol.job import Ending, Outcome
from .dispatch import Dispatcher, kind_of
from .figures import Meters
from .jobs import attempts, cells, commands
from .jobs.describe import reason_for
from .jobs.records import Grant, Job
from .placement.scheduler import Scheduler
from .roster import Roster
from .turn import Session, Turn

_EVERY_TASK = 1 << 31
_HOSTS_FAULT = (Ending.EXITED, Ending.NOT_STARTED)


class Tracker:
    def __init__(
        self, turn: Turn, scheduler: Scheduler, roster: Roster, dispatcher: Dispatcher, meters: Meters
    ) -> None:
        self._turn, self._table, self._scheduler = turn, turn.table, scheduler
        self._roster, self._dispatcher, self._meters = roster, dispatcher, meters
        self._ready: dict[int, None] = {}  # gated grants whose nodes have checked them

    def grants_on(self, node: str) -> list[Grant]:
        return sorted(self._table.grants_on.get(node, {}).values(), key=lambda grant: grant.id)

    def inventory(self, session: Session, inventory: grants.Inventory) -> None:
        node = self._table.nodes[session.node]
        held = {report.grant for report in inventory.reports}
        for grant in self.grants_on(session.node):
            if grant.id in held:
                self._table.to_stop[grant.id] = grant
            elif node.keeper == inventory.keeper and grant.id > inventory.last_grant:
                self._record(grant, [], None, closed=True)  # it never arrived, and now never will
            else:
                self.write_off(grant, f"the keeper on {node.info.name} restarted with no record of it")
        session.strays.clear()
        for report in inventory.reports:
            self.report(session, report)
        session.synced = True
        self._roster.store(replace(node, keeper=inventory.keeper))
        if node.drained:
            self.recall(session.node)

    def write_off(self, grant: Grant, reason: str) -> None:
        count = sum(run.count for run in grant.runs)
        self._record(grant, [Outcome(Ending.LOST, reason=reason)] * count, None, closed=True)

    def report(self, session: Session, report: grants.Report) -> None:
        grant = self._table.grants.get(report.grant)
        if grant is None or grant.node != session.node:
            self._stray(session, report)
            return
        if report.first > grant.done:
            # The keeper has dropped outcomes that were acknowledged before the ledger was recovered.
            missing = Outcome(Ending.LOST, reason="its outcome was lost with the ledger")
            report = replace(
                report, first=grant.done, outcomes=[missing] * (report.first - grant.done) + report.outcomes
            )
        left = sum([run.count for run in grant.runs])
        outcomes = report.outcomes[grant.done - report.first :][:left]
        keep = None if report.keep is None else max(report.keep - grant.done - len(outcomes), 0)
        if keep is not None and keep >= left - len(outcomes):
            keep = None
        if outcomes or report.closed or keep is not None or grant.lost:
            self._observe(grant, outcomes, keep is not None)
            self._record(grant, outcomes, keep, report.closed)
        if report.outcomes or report.closed:
            self._turn.send(session, grants.Recorded(grant.id, grant.done, report.closed))
        if report.ready and not report.closed:
            self._on_ready(session, grant)

    def _stray(self, session: Session, report: grants.Report) -> None:
        # Only a leader with a majority may call a grant unknown.
        self._turn.fence()
        if report.closed:
            session.strays.discard(report.grant)
            self._turn.send(session, grants.Recorded(report.grant, report.first + len(report.outcomes), True))
        elif report.grant not in session.strays:
            session.strays.add(report.grant)
            reason = "the ledger has no record of it"
            self._turn.send(session, grants.Stop(report.grant, 0, _EVERY_TASK, Ending.EVICTED, reason))
        self._roster.refresh(session.node)

    def _record(self, grant: Grant, outcomes: list[Outcome], keep: int | None, closed: bool) -> None:
        self._turn.do(commands.Record(grant.id, outcomes, keep, closed))
        if closed:
            self._ready.pop(grant.id, None)
            self._scheduler.release(grant.id, self._turn.now)

    def _observe(self, grant: Grant, outcomes: list[Outcome], cut_short: bool) -> None:
        at = 0
        alike: list[tuple[Hashable, Job, list[Outcome]]] = []  # neighbouring successes are taken together
        unfinished = None
        for run in grant.runs:
            part = outcomes[at : at + run.count]
            at += run.count
            if not run.void:
                job = self._table.jobs[run.job]
                kind = kind_of(job)
                if (
                    part
                    and alike
                    and alike[-1][0] == kind
                    and part[-1].succeeded
                    and alike[-1][2][-1].succeeded
                ):
                    alike[-1][2].extend(part)
                elif part:
                    alike.append((kind, job, part))
                if cut_short and at > len(outcomes):
                    unfinished = job
            if at > len(outcomes):
                break
        for kind, job, part in alike:
            self._dispatcher.learn(kind, part)
            self._watch_host(grant.node, kind, job, part)
        if unfinished:
            self._dispatcher.distrust(unfinished)

    def _watch_host(self, node: str, kind: Hashable, job: Job, outcomes: list[Outcome]) -> None:
        failures = [outcome for outcome in outcomes if not outcome.succeeded]
        counted = self._meters.outcomes
        counted["succeeded"] += len(outcomes) - len(failures)
        for outcome in failures:
            counted["failed" if outcome.ending is Ending.EXITED else outcome.ending.name.lower()] += 1
        watch, spec = self._dispatcher.failures, job.spec
        if not failures:
            verdicts = watch.succeeded(node, kind, len(outcomes))
        elif failures[-1].ending in _HOSTS_FAULT and not (spec.needs.hosts or spec.needs.prefer or spec.gang):
            if len(failures) < len(outcomes):
                watch.forget(node)
            # Neighbours in one report tend to fail for one cause, so they count once.
            verdicts = watch.failed(node, kind, reason_for(replace(failures[-1], reason=None)) or "")
        else:
            return
        for verdict in verdicts:
            self._roster.put_aside(verdict)

    def _on_ready(self, session: Session, grant: Grant) -> None:
        if grant.evicted or not (live := attempts.live_runs(self._table, grant)):
            return
        if not grant.gated:
            self._send_stops(grant)
            self._turn.send(session, grants.Start(grant.id))
            return
        self._ready[grant.id] = None
        ((job, _),) = live
        whole = job.progress.tally[cells.GRANTED] == job.spec.gang
        if whole and all(
            id in self._ready and g.node in self._roster.sessions for id, g in job.grants.items()
        ):
            self._turn.do(commands.Open(job.progress.id))
            for member in job.grants.values():
                self._turn.send(self._roster.sessions[member.node], grants.Start(member.id))

    def disband_gangs(self, node: str) -> None:
        """Nothing of a gang that waits for this node has started, so it can simply be placed again."""
        for grant in self.grants_on(node):
            for job, _ in attempts.live_runs(self._table, grant) if grant.gated else ():
                if job.progress.tally[cells.GRANTED] == job.spec.gang:
                    self._turn.do(commands.Disband(job.progress.id))

    def recall(self, node: str, only: Job | None = None) -> None:
        """Ask for the tasks that have not started."""
        if (session := self._roster.sessions.get(node)) and session.synced:
            for grant in self.grants_on(node):
                if sum(run.count for run in grant.runs) > 1 and (only is None or grant.id in only.grants):
                    self._turn.send(session, grants.Recall(grant.id))

    def send_stops(self) -> None:
        stopping, self._table.to_stop = self._table.to_stop, {}
        for grant in stopping.values():
            self._send_stops(grant)

    def _send_stops(self, grant: Grant) -> None:
        session = self._roster.sessions.get(grant.node)
        if session is None or grant.id not in self._table.grants:
            return  # its next inventory brings them up again
        if grant.evicted:
            self._turn.send(session, grants.Stop(grant.id, 0, _EVERY_TASK, Ending.EVICTED, grant.evicted))
        offset = grant.done
        for run in grant.runs:
            stale = [(run.first, run.first + run.count, "its job has moved on")]
            if not run.void:
                progress = self._table.jobs[run.job].progress
                stale = [
                    (start, stop, progress.reason or "a later attempt replaces it")
                    for start, stop, cell in progress.tasks.runs(run.first, run.first + run.count)
                    if cell & cells.STATE not in (cells.GRANTED, cells.SILENT)
                    or cells.attempts(cell) != run.attempt
                ]
            for start, stop, reason in stale:
                first = offset + start - run.first
                self._turn.send(session, grants.Stop(grant.id, first, stop - start, Ending.CANCELLED, reason))
            offset += run.count
