"""Runs the implementation in a subprocess, so that a crash or a hang costs one case."""

import multiprocessing
import os
import signal
import tempfile
import time
from contextlib import suppress
from multiprocessing import forkserver
from pathlib import Path
from typing import Any

import psutil

from ..errors import UsageError
from ..schema.case_result import CaseResult, Symptom, make_failure
from ..settings import Settings
from .device_lock import reserve_device_memory
from .executor import ExecutionRequest, ExecutorInfo
from .server import serve_requests

HEADROOM_BYTES = 4 << 30  # the host memory that a case may take beyond twice its estimated peak
TIMEOUT_DOUBLING_ELEMENTS = 2**25  # a case of this many elements gets twice the timeout
# A restart need not import these. None imports Triton, whose interpreter must be enabled first.
PRELOADED_MODULES = ["torch", "torch.fx.experimental.symbolic_shapes", "kernelproof.execution.in_process"]


class SubprocessFailure(Exception):
    """The subprocess ended, or was killed, before it sent a response."""

    def __init__(self, symptom: Symptom, message: str, *, aborted: bool = False) -> None:
        super().__init__(message)
        self.symptom, self.aborted = symptom, aborted


class Sandbox:
    """The `Executor` that forwards each request to an `InProcessExecutor` in a subprocess that starts on demand."""

    def __init__(self, settings: Settings, worker_index: int = 0, worker_count: int = 1) -> None:
        self.settings, self.worker_index, self.worker_count = settings, worker_index, worker_count
        self._process: Any = None
        self._info: ExecutorInfo | None = None
        self._log = tempfile.NamedTemporaryFile(prefix="kernelproof-", suffix=".log")  # noqa: SIM115 (see close)
        # The workers already use every core, so thread pools inside them would only compete.
        for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
            os.environ.setdefault(variable, "1")
        # glibc would return each of a golden's temporaries to the system, and page it in again for the next.
        os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(32 << 20))
        os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(256 << 20))
        forkserver.set_forkserver_preload(PRELOADED_MODULES)
        forkserver.ensure_running()

    @property
    def info(self) -> ExecutorInfo:
        return self._info or self._start_process()

    def execute(self, request: ExecutionRequest) -> CaseResult:
        info, case, operator = self.info, request.case, self.settings.registry[request.case.operator]
        capacity_bytes, scenario = info.platform.device_bytes, info.get_scenario(request.scenario)
        required_bytes = operator.estimate_peak_bytes(case, paged=info.platform.device == "cpu")
        if required_bytes > 0.9 * capacity_bytes and case.operator in info.operators:
            note = f"needs about {required_bytes:,} bytes, and the device has {capacity_bytes:,}"
            return CaseResult("not_run", note=note)
        size_factor = 1 + operator.get_max_element_count(case) / TIMEOUT_DOUBLING_ELEMENTS
        timeout = self.settings.case_timeout * size_factor * scenario.timeout_factor
        if request.short_timeout:
            timeout = max(timeout / 10, min(timeout, 5))
        if scenario.needs_new_process:
            self.stop_process()
        # A case that runs out of memory is tried again with the whole device.
        for memory_fraction in (required_bytes / capacity_bytes, 1.0):
            with reserve_device_memory(info.device, memory_fraction, self.worker_index, self.worker_count):
                result = self._send_request(request, timeout, HEADROOM_BYTES + 2 * required_bytes)
            if not result.out_of_memory:
                break
        if scenario.needs_new_process and result.failures:  # later cases would fail on the state that it made
            self.stop_process()
        return result

    def stop_process(self) -> None:
        if self._process is not None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with any compiler that it started
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None

    def close(self) -> None:
        self.stop_process()
        self._log.close()

    def _start_process(self) -> ExecutorInfo:
        context = multiprocessing.get_context("forkserver")
        self._pipe, child_pipe = context.Pipe()
        arguments = (child_pipe, self.settings, self.worker_index, self._log.name)
        self._process = context.Process(target=serve_requests, args=arguments)
        self._process.start()
        child_pipe.close()
        try:
            info: ExecutorInfo = self._receive_response(max(5 * self.settings.case_timeout, 120), 16 * HEADROOM_BYTES)
        except SubprocessFailure as failure:
            raise UsageError(f"--impl {self.settings.implementation} failed on import: {failure}") from None
        self._info, self._initial_bytes = info, self._get_resident_bytes()
        return info

    def _send_request(self, request: ExecutionRequest, timeout: float, max_case_bytes: int) -> CaseResult:
        if self._process is None:
            self._start_process()
        os.truncate(self._log.name, 0)
        with suppress(BrokenPipeError):  # waiting for the response then reports how the process ended
            self._pipe.send(request)
        try:
            result: CaseResult = self._receive_response(timeout, self._initial_bytes + HEADROOM_BYTES + max_case_bytes)
        except SubprocessFailure as failure:
            return CaseResult(measurements=[make_failure(failure.symptom, str(failure))], aborted=failure.aborted)
        if result.requires_restart or self._get_resident_bytes() > self._initial_bytes + HEADROOM_BYTES:
            self.stop_process()
        return result

    def _get_resident_bytes(self) -> int:
        with suppress(psutil.Error):
            return int(psutil.Process(self._process.pid).memory_info().rss)
        return 0

    def _receive_response(self, timeout: float, max_bytes: int) -> Any:
        deadline = time.monotonic() + timeout
        try:
            while not self._pipe.poll(0.05):
                if not self._process.is_alive():
                    raise EOFError
                if time.monotonic() > deadline:
                    raise SubprocessFailure("timeout", f"no answer within {timeout:.0f} s")
                if self._get_resident_bytes() > max_bytes:
                    raise SubprocessFailure("crash", f"stopped for taking more than {max_bytes:,} bytes of host memory")
            response = self._pipe.recv()
            if isinstance(response, Exception):
                raise response
        except (EOFError, ConnectionResetError):
            failure = self._describe_exit()
            self.stop_process()
            raise failure from None
        except BaseException:
            self.stop_process()
            raise
        return response

    def _describe_exit(self) -> SubprocessFailure:
        self._process.join(10)
        code = self._process.exitcode or 0
        signal_names = {member.value: member.name for member in signal.Signals}
        cause = f"died of {signal_names.get(-code, f'signal {-code}')}" if code < 0 else f"exited with code {code}"
        with Path(self._log.name).open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - 2**16, 0))
            output = " ".join(log.read().decode(errors="replace").split())
        # The cause is at the end of the output: just before the report of Python's fault handler, or at its start.
        before, separator, after = output.partition("Fatal Python error")
        log_tail = before[-300:] + separator + after[:200]
        aborted = code == -signal.SIGABRT and "illegal memory access" not in output
        return SubprocessFailure("crash", f"the process {cause}{log_tail and ': '}{log_tail}", aborted=aborted)
