"""The entry point of a `LocalPool` worker process.

The driver writes pickled commands to the worker's stdin: the serialized arguments of a job group, or
`STOP_COMMAND`. The worker writes pickled `Progress` and `JobResult` messages to its stdout.
"""

import os
import pickle
import signal
import sys
from queue import SimpleQueue
from threading import Thread
from typing import BinaryIO, NoReturn

STOP_COMMAND = b"stop"
_STDIN, _STDOUT, _STDERR = 0, 1, 2


def main() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The driver receives Ctrl-C too, and sends STOP_COMMAND.
    command_pipe, message_pipe = _detach_standard_streams()
    job_queue: SimpleQueue[bytes] = SimpleQueue()
    Thread(target=_read_commands, args=(command_pipe, job_queue), daemon=True).start()

    # Importing PyTorch takes seconds, during which the worker must already respond to the driver.
    from steadylearn.concurrency import Terminated
    from steadylearn.sweep.local_pool import execute_jobs
    from steadylearn.sweep.plan import JobResult

    def send_message(message: object) -> None:
        pickle.dump(message, message_pipe)
        message_pipe.flush()

    try:
        while True:
            jobs, device, thread_count, track_progress = pickle.loads(job_queue.get())
            error_message = execute_jobs(
                jobs, device, thread_count, track=send_message if track_progress else None
            )
            sys.stdout.flush()
            send_message(JobResult(jobs, error_message))
    except (Terminated, BrokenPipeError):
        os._exit(128 + signal.SIGTERM)


def _detach_standard_streams() -> tuple[BinaryIO, BinaryIO]:
    """Move the driver's pipes to private descriptors, and return the command pipe and the message pipe.

    Stdin becomes the null device. Windows serializes synchronous I/O on a pipe, so a library that inspects
    stdin while loading would block behind the pending read of `_read_commands`
    (https://github.com/numpy/numpy/issues/24290). Stdout becomes stderr, so that the output of a custom
    method cannot corrupt the messages.
    """
    command_pipe, message_pipe = os.fdopen(os.dup(_STDIN), "rb"), os.fdopen(os.dup(_STDOUT), "wb")
    null_descriptor = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null_descriptor, _STDIN)
    os.close(null_descriptor)
    os.dup2(_STDERR, _STDOUT)
    return command_pipe, message_pipe


def _read_commands(command_pipe: BinaryIO, job_queue: SimpleQueue[bytes]) -> NoReturn:
    try:
        while True:
            command = pickle.load(command_pipe)
            if command == STOP_COMMAND:
                # Raised within the process, SIGTERM reaches the run's handler on every system, and the run
                # writes a checkpoint. `Popen.terminate` runs no handler on Windows.
                signal.raise_signal(signal.SIGTERM)
            else:
                job_queue.put(command)
    finally:
        os._exit(1)  # The driver has exited. An orphaned worker would keep its run directories locked.


if __name__ == "__main__":
    main()
