"""A lease that lets one command at a time train a run.

It compares no clocks, so it holds across machines.
"""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Event, Thread

from data_io import versioned
from data_io.digests import digest
from data_io.versioned import Version
from detectors.errors import InputError, RunError, UnreachableError
from ray_jobs.background import PARTING_SECONDS
from ray_jobs.store.runs import Failure, Owner, Run
from ray_jobs.terminal import say

BEAT_SECONDS = 1.0
SILENT_BEATS = 6


class LeaseLostError(RunError):
    pass


def require_lease(run: Run, token: str) -> None:
    """Workers call this before they write, which stops those that have outlived their command."""
    owner = run.read(Owner)
    if owner is None or owner.token != token:
        raise LeaseLostError(f"Another command has taken over run {run.name}.")


def is_held(run: Run) -> bool:
    """A killed command leaves its lease behind, so only a heartbeat that moves tells."""
    owner, deadline = run.read(Owner), time.monotonic() + 2.5 * _beat_seconds(run)
    while _may_live(owner) and time.monotonic() < deadline:
        time.sleep(_beat_seconds(run) / 2)
        if (later := run.read(Owner)) != owner:
            return _may_live(later)
    return False


class Lease:
    """Every write is conditional on the one before, so of two commands only one gets it."""

    def __init__(self, run: Run) -> None:
        self._run, self._uri, self._released = run, run.location(Owner), Event()
        self._seconds = _beat_seconds(run)

    def run_until_done(self, launch: Callable[[str], None]) -> None:
        """Calls `launch(token)` until the run is done.

        While another command is at it, this one waits.
        """
        while not self._released.is_set():
            abandoned = self._wait_for_turn()
            if self._run.is_done():
                return
            token, ended = uuid.uuid4().hex, Event()
            if not (held := self._write(abandoned, token, 0)):
                continue
            heartbeat = Thread(target=self._send_heartbeats, args=(held, token, ended), daemon=True)
            heartbeat.start()
            try:
                self._run.remove(Failure)
                launch(token)
            except LeaseLostError:
                continue
            except (InputError, RunError) as error:
                if not isinstance(error, UnreachableError):
                    with suppress(InputError):  # storage may be what failed
                        self._run.write(Failure(message=str(error)))
                raise
            finally:
                ended.set()
                heartbeat.join(PARTING_SECONDS)  # storage may be away

    def release(self) -> None:
        """Gives the lease up, from another thread.

        The workers stop within seconds, and `run_until_done` returns.
        """
        self._released.set()

    def _write(self, expected: Version | None, token: str, beat: int) -> Version | None:
        owner = Owner(token=token, beat=beat, machine=_machine(), process=os.getpid())
        return versioned.swap(self._uri, expected, owner.model_dump_json(indent=1).encode())

    def _wait_for_turn(self) -> Version | None:
        """The lease, once its owner has left, died or fallen silent."""
        seen, silent, told = versioned.read(self._uri), 0.0, False
        while _may_live(self._run.parse(Owner, seen)) and silent < SILENT_BEATS:
            time.sleep(self._seconds / 2)
            asked, earlier, seen = time.monotonic(), seen, versioned.read(self._uri)
            # After an outage the count starts again, because the owner could not write either.
            was_away = time.monotonic() - asked > self._seconds
            silent = silent + 0.5 if seen == earlier and not was_away else 0
            if not told and (seen != earlier or silent > 1):
                say(f"Another command holds run {self._run.name}. Waiting for it.")
                told = True
        return seen

    def _send_heartbeats(self, held: Version | None, token: str, ended: Event) -> None:
        beat, leaving = 0, False
        while held and not leaving:
            leaving = ended.wait(self._seconds) or self._released.is_set()
            with suppress(InputError):  # the workers report what is wrong with storage
                held, beat = self._write(held, "" if leaving else token, beat + 1), beat + 1


def _beat_seconds(run: Run) -> float:
    return run.poll_seconds(BEAT_SECONDS)


def _may_live(owner: Owner | None) -> bool:
    """On this machine, a command that has died is seen at once."""
    if owner is None or not owner.token:
        return False
    return owner.machine is None or owner.machine != _machine() or os.path.exists(f"/proc/{owner.process}")


@cache
def _machine() -> str | None:
    """What the processes that see each other's ids have in common. Only Linux tells."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return digest(boot, os.readlink("/proc/self/ns/pid"), os.getuid())
    return None
