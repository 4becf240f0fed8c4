"""Routes each client request to its answer."""

from msgspec.structs import replace

from ...protocol import limits, local
from ...protocol.cluster import Ask
from ...protocol.errors import CoveyError, UnavailableError, UsageError
from ...protocol.units import counted
from ...protocol.views import Explanation, Receipt, TotalsView
from ..absence import Absences
from ..dispatch import Dispatcher
from ..jobs import cells, describe
from ..jobs.history import History
from ..jobs.records import Job, Progress
from ..placement.scheduler import Scheduler
from ..roster import Roster
from ..tracking import Tracker
from ..turn import Session, Turn
from ..vault import Vault
from .catalog import Catalog
from .jobs import ImpossibleError, JobRequests
from .operations import Operations
from .overview import Overviews
from .privacy import WITHHELD, may_touch, screen_job
from .waits import EVENTS, Waits

_JOINING_S = 2.0  # how long a node that gossip knows may take to introduce itself


class Desk:
    def __init__(
        self,
        turn: Turn,
        history: History,
        vault: Vault,
        scheduler: Scheduler,
        roster: Roster,
        dispatcher: Dispatcher,
        tracker: Tracker,
        absences: Absences,
    ) -> None:
        self._turn, self._scheduler, self._roster, self._dispatcher = turn, scheduler, roster, dispatcher
        self._catalog = Catalog(turn.table, history)
        self._overviews = Overviews(turn, self._catalog)
        self._operations = Operations(turn, roster, absences)
        self.jobs = JobRequests(turn, self._catalog, vault, scheduler, roster, tracker)
        self.waits = Waits(turn)
        self._joining: set[str] = set()
        self._parked: list[tuple[Session, Ask, float]] = []

    def expect(self, node: str) -> None:
        self._joining.add(node)
        self._turn.after(_JOINING_S, lambda: self.arrived(node))

    def arrived(self, node: str) -> None:
        self._joining.discard(node)

    def resume(self) -> None:
        """Try the submissions again that waited for the founding, or for nodes that were just joining."""
        parked, self._parked = self._parked, []
        for session, ask, since in parked:
            if not session.closed:
                self.ask(session, ask, since)

    def ask(self, session: Session, ask: Ask, since: float | None = None) -> None:
        request = ask.request
        try:
            match request:
                case local.Enqueue():
                    self._enqueue(session, ask, request, self._turn.now if since is None else since)
                case local.Watch():
                    self._watch(session, ask.caller, request)
                case local.Wait():
                    self._wait(session, request)
                case local.Results():
                    results = self._catalog.results
                    self.waits.start(
                        session, request.id, [request.job], lambda _, __: results(ask.caller, request), None
                    )
                case local.Events(follow=True):
                    self._follow_events(session, request)
                case _:
                    self._turn.fence()
                    self.waits.answer(session, request.id, self._answer(ask.caller, request))
        except CoveyError as error:
            self.waits.refuse(session, request.id, error)

    def _answer(self, caller: local.Caller, request: local.Request) -> object:
        match request:
            case local.Show():
                job = self._catalog.job(request.job)
                detail = describe.job_detail(job, may_touch(caller, job.progress))
                return screen_job(caller, job.progress, detail)
            case local.Jobs():
                return self._catalog.listing(caller, request)
            case local.Overview():
                return self._overviews.answer(caller, request)
            case local.Tasks():
                return self._catalog.tasks(caller, request)
            case local.Why():
                return self._why(caller, self._catalog.job(request.job))
            case local.Control():
                return self.jobs.control(caller, request)
            case local.Events():
                return self._catalog.events(request)
            case local.Usage():
                return self._operations.usage()
            case local.Totals():
                return TotalsView(len(self._turn.table.jobs), describe.count_all_states(self._turn.table))
            case local.Maintain():
                return self._operations.maintain(caller, request)
            case local.Jar():
                return self._operations.jar(caller, request)
            case local.Rules():
                return self._operations.rules(caller, request)
            case _:
                raise UsageError(f"the coordinator does not answer {type(request).__name__}")

    def _enqueue(self, session: Session, ask: Ask, request: local.Enqueue, since: float) -> None:
        waited = self._turn.now - since
        unsettled = waited < _JOINING_S and (bool(self._joining) or self._dispatcher.paused)
        if not self._roster.cluster.ready:
            if waited > limits.COORDINATOR_PATIENCE_S:
                raise UnavailableError(
                    "the cluster's founders have not all become voters yet; see `covey status`"
                )
        elif not (unsettled and any(spec.each_node for spec in request.jobs)):
            try:
                ids = self.jobs.enqueue(ask.caller.user, request.jobs)
            except ImpossibleError:
                if not unsettled:
                    raise
            else:
                self._turn.fence()
                self.waits.answer(session, request.id, list(map(Receipt, ids)))
                return
        self._parked.append((session, ask, since))

    def _watch(self, session: Session, caller: local.Caller, request: local.Watch) -> None:
        first = self._catalog.progress(request.job)

        def check(changed: list[Job], expired: bool) -> object | None:
            progress = changed[-1].progress if changed else first
            spread = request.nodes is not None and len(progress.sites) > request.nodes
            due = expired or spread or progress.ended is not None
            return self._catalog.view_for(caller, progress) if due else None

        self.waits.start(session, request.id, [request.job], check, request.timeout)

    def _wait(self, session: Session, request: local.Wait) -> None:
        ids = list(dict.fromkeys(request.jobs))
        stored = [id for id in ids if not self._catalog.in_memory(id)]
        if len(stored) > limits.WAIT_ROWS:
            ids = stored[: limits.WAIT_ROWS]
        jobs = self._catalog.lookup(ids)
        for id in ids:
            if id not in jobs:
                raise self._catalog.missing(id)
        ended: dict[int, str] = {}

        def look_at(progress: Progress) -> None:
            if progress.ended is None:
                ended.pop(progress.id, None)
            else:
                ended[progress.id] = progress.final_state

        def check(changed: list[Job], expired: bool) -> object | None:
            for job in changed:
                look_at(job.progress)
            done = expired or len(ended) == len(ids) or (request.any and bool(ended))
            return list(ended.items()) if done else None

        for progress in jobs.values():
            look_at(progress)
        jobs.clear()
        self.waits.start(session, request.id, ids, check, request.timeout)

    def _follow_events(self, session: Session, request: local.Events) -> None:
        def check(_: list[Job], __: bool) -> object | None:
            if events := self._catalog.events(request):
                return events
            request.after = self._turn.table.summary.last_event
            return None

        self.waits.start(session, request.id, [EVENTS], check, None)

    def _why(self, caller: local.Caller, job: Job) -> Explanation:
        progress, spec = job.progress, job.spec
        view, tally = self._catalog.view_for(caller, progress), progress.tally
        if progress.ended is not None:
            failure = view.failure
            which = f"task {failure.index}: " if failure and progress.tasks.size > 1 else ""
            summary = f"it ended as {view.state}" + (f": {which}{failure.reason}" if failure else "")
        elif progress.waiting_for:
            jobs = describe.some_of([str(id) for id in progress.waiting_for])
            lost = any(self._catalog.progress(id).tally[cells.SILENT] for id in progress.waiting_for)
            summary = f"it waits for job {jobs} to end" + (
                ", where a lost task may still be alive" if lost else ""
            )
        elif tally[cells.QUEUED] and 0 < spec.limit <= len(job.grants):
            summary = f"it runs as many tasks at once as its limit of {spec.limit} allows"
        elif tally[cells.QUEUED]:
            demand = self._dispatcher.demand(job)
            if not may_touch(caller, progress):
                demand = replace(demand, declined=tuple((node, WITHHELD) for node, _ in demand.declined))
            return self._scheduler.why(demand, self._turn.now)
        elif tally[cells.BACKOFF] and progress.backoff:
            seconds = max(progress.backoff[0][0] - self._turn.wall, 0)
            summary = (
                f"it will retry {counted(tally[cells.BACKOFF], 'failed task')}, the next in {seconds:.0f}s"
            )
        elif tally[cells.HELD]:
            held = counted(tally[cells.HELD], "held task")
            summary = f"it has {held}; `covey release {progress.id}` lets it go on"
        else:
            nodes = dict.fromkeys(grant.node for grant in job.grants.values())
            silent = [self._roster.name(node) for node in nodes if node not in self._roster.sessions]
            summary = f"it is running on {describe.some_of([self._roster.name(node) for node in nodes])}"
            if silent:
                summary += (
                    f"; {describe.some_of(silent)} fell silent, and counts as lost after {spec.lost_after:g}s"
                )
        return Explanation(summary, {})
