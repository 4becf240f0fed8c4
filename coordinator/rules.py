"""Submission rules: an administrator's script that accepts, corrects or rejects each job.

docs/rules.md has the conversation: a line of JSON in for each job, and a line of JSON out.
"""

import asyncio
import contextlib
import json
import os
import signal
from collections.abc import Collection
from pathlib import Path
from subprocess import PIPE
from typing import Any, Literal

import msgspec

from ..protocol import items
from ..protocol.errors import CoveyError, RefusedError
from ..protocol.job import JobSpec
from ..protocol.local import JobOptions
from ..protocol.options import to_options, to_spec

TIMEOUT_S = 10.0
_AT_ONCE = 8
_ANSWER_BYTES = 16 << 20
_TEXT_FIELDS = ("cwd", "output", "error")
_HIDDEN = (
    "token",
    "each",
    "script",
    "script_at",
    "variables",
    "attached",
    "input",
    "window",
    "env",
    "clean_env",
)


class Verdict(msgspec.Struct, forbid_unknown_fields=True):
    verdict: Literal["accept", "correct", "reject"]
    message: str = ""
    options: dict[str, Any] = {}


def question(user: str, spec: JobSpec) -> bytes:
    options = {
        name: value for name, value in msgspec.structs.asdict(to_options(spec)).items() if name not in _HIDDEN
    }
    job = {
        "user": user,
        "options": options,
        "each_lines": items.count(spec.items),
        "script": spec.program.script,
    }
    return json.dumps(job, default=os.fsdecode).encode() + b"\n"


def obey(spec: JobSpec, answer: bytes) -> JobSpec:
    try:
        verdict = msgspec.convert(json.loads(answer), Verdict)
        if verdict.verdict == "correct":
            return _corrected(spec, verdict.options)
    except (ValueError, TypeError, RecursionError, msgspec.ValidationError, CoveyError) as error:
        raise _broken(f"gave an answer that cannot be used ({error})") from None
    if verdict.verdict == "reject":
        raise RefusedError(
            f"the submission rules reject {spec.name}: {verdict.message or 'no reason was given'}"
        )
    return spec


def _corrected(spec: JobSpec, changes: dict[str, Any]) -> JobSpec:
    for name, value in changes.items():
        if name in _HIDDEN and name != "env":
            raise ValueError(f"{name} cannot be changed")
        if name in _TEXT_FIELDS and value is not None:
            changes[name] = os.fsencode(value)
        elif name in ("argv", "env"):
            changes[name] = [os.fsencode(word) for word in msgspec.convert(value, list[str])]
    options = msgspec.structs.asdict(to_options(spec))
    changes["env"] = options["env"] + changes.get("env", [])
    return to_spec(msgspec.convert(options | changes, JobOptions, builtin_types=[bytes]), spec.environment)


def _broken(what: str) -> RefusedError:
    return RefusedError(
        f"the job is rejected because the submission rules' script {what}; tell the administrator"
    )


class Runner:
    def __init__(self, folder: Path) -> None:
        self._path = folder.absolute() / "rules"
        self._script: bytes | None = None
        self._slots = asyncio.Semaphore(_AT_ONCE)

    async def apply(
        self, script: bytes, user: str, specs: list[JobSpec], accepted: Collection[str]
    ) -> list[JobSpec]:
        """Jobs whose tokens are in `accepted` exist already, and are not judged twice."""
        if not (new := [spec for spec in specs if spec.token not in accepted]):
            return specs
        async with self._slots:
            try:
                self._save(script)
                answers = await self._run(b"".join(question(user, spec) for spec in new))
            except OSError as error:
                raise _broken(f"could not be run ({error.strerror})") from None
        lines = [line for line in answers.splitlines() if line.strip()]
        if len(lines) != len(new):
            raise _broken(f"printed {len(lines)} line(s) for {len(new)} job(s)")
        verdicts = iter(lines)
        return [spec if spec.token in accepted else obey(spec, next(verdicts)) for spec in specs]

    def _save(self, script: bytes) -> None:
        if script != self._script:
            (draft := self._path.with_suffix(".new")).write_bytes(script)
            draft.chmod(0o700)
            draft.replace(self._path)
            self._script = script

    async def _run(self, questions: bytes) -> bytes:
        process = await asyncio.create_subprocess_exec(
            self._path, stdin=PIPE, stdout=PIPE, cwd="/", start_new_session=True
        )
        if process.stdin is None or process.stdout is None:
            raise RuntimeError("the pipes were asked for")
        try:
            async with asyncio.timeout(TIMEOUT_S):
                with contextlib.suppress(RuntimeError):  # it has exited already
                    process.stdin.write(questions)
                process.stdin.close()
                try:
                    await process.stdout.readexactly(_ANSWER_BYTES)
                    raise _broken("prints without end")
                except asyncio.IncompleteReadError as end:
                    answers = end.partial
                if code := await process.wait():
                    raise _broken(f"failed with exit code {code}")
                return answers
        except TimeoutError:
            raise _broken(f"gave no answer within {TIMEOUT_S:g}s") from None
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
