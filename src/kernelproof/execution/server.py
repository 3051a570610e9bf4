"""The main function of the sandbox's process. It imports torch only when it runs, since the parent imports it too."""

import faulthandler
import gc
import multiprocessing
import os
import resource
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection

from ..errors import UsageError
from ..settings import Settings

GC_FREEZE_MODULE_COUNT = 200  # this many new modules mean that torch has imported its compiler


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)


def serve_requests(pipe: Connection, settings: Settings, worker_index: int, log_path: str) -> None:
    """Sends the `ExecutorInfo` through `pipe`, and then a `CaseResult` or an exception for each request."""
    from .in_process import InProcessExecutor

    os.setpgrp()  # Ctrl-C must not reach this process, or it would look like a crash
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    log_descriptor = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(log_descriptor, descriptor)
    faulthandler.enable(all_threads=False)
    try:
        executor = InProcessExecutor(settings, worker_index=worker_index)
        pipe.send(executor.info)
        module_count = 0
        while True:
            # The memory scenarios collect garbage often, and need not traverse the imported modules each time.
            if len(sys.modules) > module_count + GC_FREEZE_MODULE_COUNT:
                module_count = len(sys.modules)
                gc.collect()
                gc.freeze()
            pipe.send(executor.execute(pipe.recv()))
    except UsageError as error:
        pipe.send(error)
    except Exception:
        pipe.send(RuntimeError(f"an error in the suite itself:\n{traceback.format_exc()}"))
