"""A lease that lets one command at a time train a run.

It compares no clocks, so it holds across machines.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from threading import Event, Thread

from detectors.errors import InputError, RunError, UnreachableError
from ray_jobs.store.runs import Failure, Owner, Run
from ray_jobs.terminal import say

BEAT_SECONDS = 1.0
SILENT_BEATS = 5


class LeaseLostError(RunError):
    pass


def require_lease(run: Run, token: str) -> None:
    """Workers call this before they write, which stops those that have outlived their command."""
    owner = run.read(Owner)
    if owner is None or owner.token != token:
        raise LeaseLostError(f"Another command has taken over run {run.name}.")


class Lease:
    def __init__(self, run: Run) -> None:
        self._run, self._released = run, Event()

    def run_until_done(self, launch: Callable[[str], None]) -> None:
        """Calls `launch(token)` until the run is done.

        While another command is at it, this one waits.
        """
        while not self._released.is_set():
            self._wait_for_turn()
            if self._run.is_done():
                return
            token, ended = uuid.uuid4().hex, Event()
            self._run.write(Owner(token=token, beat=0))
            heartbeat = Thread(target=self._send_heartbeats, args=(token, ended), daemon=True)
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
                heartbeat.join(SILENT_BEATS * BEAT_SECONDS)  # storage may be away

    def release(self) -> None:
        """Gives the lease up, from another thread.

        The workers stop within seconds, and `run_until_done` returns.
        """
        self._released.set()

    def _wait_for_turn(self) -> None:
        owner, silent, told = self._run.read(Owner), 0, False
        while owner and owner.token and silent < SILENT_BEATS:
            time.sleep(BEAT_SECONDS)
            earlier, owner = owner, self._run.read(Owner)
            silent = silent + 1 if owner == earlier else 0
            if not silent and not told:
                say(f"Another command is training run {self._run.name}. Waiting for it.")
                told = True

    def _send_heartbeats(self, token: str, ended: Event) -> None:
        beat, leaving = 0, False
        while not leaving:
            beat, leaving = beat + 1, ended.wait(BEAT_SECONDS) or self._released.is_set()
            try:
                require_lease(self._run, token)
                self._run.write(Owner(token="" if leaving else token, beat=beat))
            except LeaseLostError:
                return
            except InputError:  # the workers report what is wrong with storage
                continue
