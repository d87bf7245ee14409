"""Following a job to its end: its log, a new machine after pre-emption, and no machine left behind."""

import time

from jaxwir.errors import JaxwirError, reason
from jaxwir.io import progress

from . import machines
from .machines import GRACE_S, Machine

SILENCE_S = 900.0
"""A machine shows as running even if its script has died. One that writes no log for this long is given up."""
_MOST_SILENT_LOSSES = 3

_NO_LOG = "wrote no log; check that its service account may read and write the bucket"


class Watcher:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._job = machine, machine.job
        self._shown: dict[str, int] = {}
        self._older_logs, self._silent_losses = 0, 0
        self._running_since: float | None = None
        self._was_created = True

    def show_logs(self) -> None:
        """What is new in them."""
        for name, text in self._job.logs().items():
            if new := text[self._shown.get(name, 0) :]:
                print(f"==> {name}\n" * (name != next(reversed(self._shown), None)) + new, end="", flush=True)
                self._shown.pop(name, None)
                self._shown[name] = len(text)

    def _replace(self, has_logged: bool) -> str:
        if self._was_created:
            self._silent_losses = 0 if has_logged else self._silent_losses + 1
            if self._silent_losses >= (_MOST_SILENT_LOSSES if self._job.spot else 1):
                return f"lost its machine, which {_NO_LOG}"
            progress.say(f"{self._job.name} was lost; asking for another machine, which resumes the run")
        self._older_logs, self._running_since, self._was_created = len(self._shown), None, False
        self._machine.delete()
        self._machine.create()
        self._was_created = True
        return ""

    def _look(self) -> str:
        """How the job ended, or nothing. The state is read first, since a machine goes only after its last record."""
        state, outcome = self._machine.state(), self._job.outcome()
        self.show_logs()
        if self._machine.requeues:
            return "" if state != "absent" else outcome or "ended with no status: it was cancelled, or ran out of time"
        if outcome:
            return outcome
        has_logged = len(self._shown) > self._older_logs
        if state in ("lost", "absent"):
            return self._replace(has_logged) if self._job.seconds_left > 0 else "reached its time cap"
        if state == "running":
            self._running_since = self._running_since or time.monotonic()
            if not has_logged and time.monotonic() - self._running_since > SILENCE_S:
                return _NO_LOG
        return ""

    def watch(self) -> None:
        """Return when the job has finished, and raise if it ends in any other way."""
        outcome = ""
        while not outcome:
            try:
                outcome = self._look()
            except Exception as error:  # no capacity, or no network: giving up would leave the machine unwatched
                progress.say(f"{reason(error)}; trying again")
            if not outcome and not self._machine.requeues and self._job.seconds_left < -GRACE_S:
                outcome = "reached its time cap"
            if not outcome:
                time.sleep(machines.POLL_S)
        self._machine.delete()
        if outcome != "finished":
            raise JaxwirError(f"the job of {self._job.workdir} {outcome}. No machine is left; `up` resumes the run")
