"""Combining concurrent requests into one call."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from steadylearn.errors import InputError


class RequestBatcher[Input, Output]:
    """Runs `process_batch` in one thread. Requests that arrive during a call form the next batch.

    `process_batch` returns one output per input. A request is never split, so a batch exceeds
    `max_batch_size` if its only request does.
    """

    def __init__(self, process_batch: Callable[[list[Input]], Sequence[Output]], max_batch_size: int) -> None:
        self._process_batch = process_batch
        self._max_batch_size = max_batch_size
        self._queue: deque[tuple[list[Input], Future[Sequence[Output]]]] = deque()
        self._executor = ThreadPoolExecutor(1, "batch")

    async def submit_request(self, inputs: list[Input]) -> Sequence[Output]:
        future: Future[Sequence[Output]] = Future()
        self._queue.append((inputs, future))
        self._executor.submit(self._process_next_batch)
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        self._executor.shutdown()

    def _process_next_batch(self) -> None:
        requests: list[tuple[list[Input], Future[Sequence[Output]]]] = []
        batch_size = 0
        while self._queue and (not requests or batch_size + len(self._queue[0][0]) <= self._max_batch_size):
            inputs, future = self._queue.popleft()
            if future.set_running_or_notify_cancel():
                requests.append((inputs, future))
                batch_size += len(inputs)
        if requests:
            self._process_requests(requests)

    def _process_requests(self, requests: list[tuple[list[Input], Future[Sequence[Output]]]]) -> None:
        try:
            outputs = self._process_batch([item for inputs, _ in requests for item in inputs])
        except Exception as error:
            for request in requests:
                # An invalid input must fail only the request that contains it.
                if isinstance(error, InputError) and len(requests) > 1:
                    self._process_requests([request])
                else:
                    request[1].set_exception(error)
            return
        for inputs, future in requests:
            future.set_result(outputs[: len(inputs)])
            outputs = outputs[len(inputs) :]
