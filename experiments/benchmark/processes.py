"""Runs jobs in another process, so that what one leaves on a GPU, or breaks there, ends with it."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from absl import logging

Jobs = dict[str, Callable[[], Any]]


def in_turn(jobs: Jobs, **environment: str) -> Iterator[tuple[str, Any]]:
    """The results of the jobs, from a new process. After a failure, another takes its place."""
    left, context = dict(jobs), multiprocessing.get_context("spawn")
    while left:
        with ProcessPoolExecutor(1, context, _prepare, (environment,)) as pool:
            for name in list(left):
                began, future = time.perf_counter(), pool.submit(left.pop(name))
                if error := future.exception():
                    logging.error("%s failed", name, exc_info=error)
                    break
                logging.info("%s took %.0f s", name, time.perf_counter() - began)
                yield name, future.result()


def _prepare(environment: dict[str, str]) -> None:
    os.environ.update(environment)
