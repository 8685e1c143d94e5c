"""Ends the worker, and all that it started, when Rubrium hangs up or dies.

A thread couldn't do that while the worker is stuck in C code, so this is a process.
"""

import contextlib
import os
import select
import signal
import socket
import threading
import time

GRACE_SECONDS = 1


def fork_worker(line: socket.socket) -> None:
    """Returns only in the worker. The keeper exits as the worker did."""
    worker = os.fork()
    if worker == 0:
        os.setpgid(0, 0)
        return

    def end_all() -> None:
        with contextlib.suppress(OSError):
            os.killpg(worker, signal.SIGKILL)

    def watch() -> None:
        hangups = select.poll()
        hangups.register(line, select.POLLHUP)
        hangups.poll()
        time.sleep(GRACE_SECONDS)
        end_all()

    threading.Thread(target=watch, daemon=True).start()
    code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    end_all()
    os._exit(code if code >= 0 else 128 - code)
