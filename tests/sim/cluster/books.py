"""Checks on what the voters record and say, against one table that is given every committed entry."""

from covey.coordinator.jobs import cells, commands
from covey.coordinator.jobs.history import History
from covey.coordinator.jobs.state import Summary
from covey.coordinator.jobs.table import Table
from covey.protocol import grants

from ..ledger_faults import require

_GLANCES = 0.05  # a difference lasts, so it need not be looked for at every step


class Books:
    def __init__(self, world, judge):
        self.table = Table(Summary())  # never checkpointed, so it keeps every job and outcome
        self.index = 0
        self.entries = {}
        self.terms = []
        self._world, self._judge = world, judge
        self._rightful = set()  # entries of leaders that had not been succeeded
        self._blocks_seen = {}
        self._stopped = {}  # jobs, by what was done to all their tasks
        self._granted, self._sent = {}, set()

    def job(self, id):
        return self.table.jobs.get(id) or self.table.retired.get(id)

    def elected(self, term):
        require(term not in self.terms, "a term has one leader")
        self.terms.append(term)

    def proposed(self, term, entry):
        if term == max(self.terms):
            self._rightful.add(entry)

    def committed(self, index, entry):
        if index <= self.index:
            require(self.entries.get(index) == entry, "all voters commit the same entries")
            return
        require(entry in self._rightful, "a leader that has been succeeded decides nothing")
        self.index, self.entries[index] = index, entry
        table, decoded = self.table, commands.decode(entry)
        table.time = decoded.time
        for command in decoded.commands:
            self._world.trace(command)
            self._vet(command)
            for job in table.apply(command):
                self._review(job)

    def _vet(self, command):
        match command:
            case commands.Add():
                require((command.user, command.spec.token) not in self.table.tokens, "a token makes one job")
            case commands.Assign():
                self._granted[command.grant] = command.node
                stopped = any(self._stopped.get(job) for job, _, _ in command.runs)
                require(not stopped, "a job that was cancelled or held is granted nothing")
            case commands.Steer(job, "cancel" | "hold" as action, 0, stop):
                if stop == self.job(job).progress.tasks.size and self._stopped.get(job) != "cancel":
                    self._stopped[job] = action
            case commands.Steer(job, action):
                if action.startswith("retry") or (action, self._stopped.get(job)) == ("release", "hold"):
                    self._stopped.pop(job, None)

    def _review(self, job):
        progress = job.progress
        tally = [0] * len(cells.NAMES)
        for start, stop, cell in progress.tasks.runs(0, progress.tasks.size):
            tally[cell & cells.STATE] += stop - start
            require(
                cell & cells.STATE != cells.QUEUED or start >= progress.cursor, "the cursor skips no task"
            )
        require(tally == progress.tally, "a job's counts are those of its tasks")
        for block in job.fresh[self._blocks_seen.get(progress.id, 0) :]:
            self._judge.recorded(job, block)
        self._blocks_seen[progress.id] = len(job.fresh)

    def sent(self, term, node, message):
        if isinstance(message, grants.Grant):
            require(self._granted.get(message.id) == node, "only a committed grant is dispatched")
            require(message.id not in self._sent, "a grant is dispatched once")
            self._sent.add(message.id)
        elif isinstance(message, grants.Recorded) and (grant := self.table.grants.get(message.grant)):
            settled = grant.done >= message.count and not message.closed
            require(settled, "a keeper is told to forget only what is committed")

    # Copies of the table

    def glance_at(self, replica):
        if self._world.chance(_GLANCES):
            self.compare(replica)

    def compare(self, replica):
        """Gives whether it stands at the last entry, and so could be compared."""
        ahead = replica._proposals or (replica.leader and replica.leader.turn._commands)
        if comparable := bool(replica.table and replica.index == self.index and not ahead):
            require(_contents(replica.table) == _contents(self.table), "tables agree at equal indexes")
        return comparable

    def glance_at_store(self, store):
        if self._world.chance(2 * _GLANCES):
            self.compare_store(store)

    def compare_store(self, store):
        table, checkpoint = store.load()
        for index, entry in self.entries.items():
            if index > checkpoint:
                table.replay(entry)
        require(
            _contents(table) == _contents(self.table), "a checkpoint and the entries after it give the table"
        )
        history = History(store.database)
        for id, job in self.table.retired.items():
            later = table.retired.get(id)
            progress = [later.progress] if later else history.progress([id])
            blocks = [*history.blocks_from(id, 0), *(later.fresh if later else ())]
            require((progress, blocks) == ([job.progress], job.fresh), "the history holds every ended job")


def _contents(table):
    return (
        table.summary,
        table.nodes,
        table.grants,
        {id: (job.spec, job.progress, sorted(job.grants)) for id, job in table.jobs.items()},
        {node: sorted(held) for node, held in table.grants_on.items() if held},
        table.environments.keys(),
        table.jobs_of,
    )
