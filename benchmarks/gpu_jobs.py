"""Runs processes side by side on one GPU, and pauses all others while one of them times something.

Compiling takes minutes of one core, and timing takes seconds of an idle machine. A job asks for its
turn over a socket, which is its standard input.
"""

import contextlib
import dataclasses
import os
import select
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence

PASSED, FAILED, LATE, STOPPED = "passed", "failed", "ran out of time", "was stopped"
_TAKES_TURNS = "AMP_FX_BENCHMARK_TAKES_TURNS"
_POLL_SECONDS = 0.05


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Within this block, the other jobs are paused. Outside a job it does nothing."""
    if _TAKES_TURNS not in os.environ:
        yield
        return
    os.write(0, b".")
    os.read(0, 1)
    try:
        yield
    finally:
        os.write(0, b".")


@dataclasses.dataclass(eq=False)
class Job:
    name: str
    command: Sequence[str]
    gigabytes: float  # of GPU memory
    status: str = "did not start"
    seconds: float = 0.0

    def start(self) -> None:
        self.socket, theirs = socket.socketpair()
        environment, self.started = os.environ | {_TAKES_TURNS: "1"}, time.monotonic()
        with theirs:
            self.process = subprocess.Popen(
                self.command, stdin=theirs, env=environment, process_group=0
            )

    def send_signal(self, number: int) -> None:
        """Signal the process, with its test and compile workers."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def has_spoken(self) -> bool:
        return bool(select.select([self.socket], [], [], 0)[0] and self.socket.recv(1))

    def end(self, status: str) -> None:
        self.send_signal(signal.SIGKILL)
        self.process.wait()
        self.socket.close()
        self.status, self.seconds = status, round(time.monotonic() - self.started, 1)


def _give_turn(job: Job, others: Sequence[Job], deadline: float) -> bool:
    """Let `job` run alone until it speaks again or exits. Return whether it did so in time."""
    for other in others:
        other.send_signal(signal.SIGSTOP)
    try:
        with contextlib.suppress(ConnectionError):  # it has died, which the caller reports
            job.socket.send(b".")
            while not job.has_spoken() and job.process.poll() is None:
                if time.monotonic() > deadline:
                    return False
                time.sleep(_POLL_SECONDS)
        return True
    finally:
        for other in others:
            other.send_signal(signal.SIGCONT)


def run(
    jobs: Sequence[Job],
    on_end: Callable[[Job], None],
    *,
    gigabytes: float,
    processes: int,
    seconds: float,
    turn_seconds: float = 60,
) -> None:
    """Run the jobs, in order of priority, as many at once as fit in `gigabytes` and `processes`.

    Whatever still runs after `seconds`, or when an exception arrives, is killed. So is a job whose
    turn takes more than `turn_seconds`.
    """
    waiting, running, deadline = list(jobs), [], time.monotonic() + seconds

    def end(job: Job, status: str) -> None:
        job.end(status)
        running.remove(job)
        on_end(job)

    try:
        while (waiting or running) and time.monotonic() < deadline:
            for job in list(waiting):
                needed = job.gigabytes + sum(other.gigabytes for other in running)
                if not running or (needed <= gigabytes and len(running) < processes):
                    job.start()
                    running.append(job)
                    waiting.remove(job)
            for job in list(running):
                if (code := job.process.poll()) is not None:
                    end(job, FAILED if code else PASSED)
                elif job.has_spoken():
                    others = [other for other in running if other is not job]
                    if not _give_turn(job, others, min(deadline, time.monotonic() + turn_seconds)):
                        end(job, LATE)
            time.sleep(_POLL_SECONDS)
    finally:
        status = STOPPED if time.monotonic() < deadline else LATE
        for job in running:
            job.send_signal(signal.SIGKILL)  # all at once, since each takes a while to exit
        for job in list(running):
            end(job, status)
