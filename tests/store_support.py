"""Utilities for tests of the store: raw contents, a fake clock, and seeded interleavings."""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest import mock

from streamnb.storage.backends import FileSystemStore, open_store
from streamnb.storage.repository import SnapshotRepository

STORE_METHODS = ("get", "put", "create", "list", "delete")


class SimulatedKill(BaseException):
    pass


def open_repository(directory):
    return SnapshotRepository(open_store(directory))


def read_files(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }


def find_files_with(directory, text):
    return [name for name, content in read_files(directory).items() if text.encode() in content]


@contextmanager
def shift_clock(seconds):
    """Shift the wall clock of this process, and the modification times of the objects it writes."""
    read_time = time.time

    def read_shifted_time():
        return read_time() + seconds

    def stamp_write(call, store, key, *arguments):
        result = call()
        if arguments:
            os.utime(f"{store.url}/{key}", (time.time(), time.time()))
        return result

    with mock.patch("time.time", read_shifted_time), intercept_store(stamp_write):
        yield


@contextmanager
def intercept_store(interceptor, methods=STORE_METHODS):
    """Replace each request to a directory store with `interceptor(call, store, key, *rest)`."""

    def wrap(method):
        return lambda *arguments: interceptor(lambda: method(*arguments), *arguments)

    with mock.patch("os.fsync"), ExitStack() as patches:
        for name in methods:
            wrapper = wrap(getattr(FileSystemStore, name))
            patches.enter_context(mock.patch.object(FileSystemStore, name, wrapper))
        yield


def kill_at_write(number):
    """Return a context in which the write or deletion with that number raises SimulatedKill."""
    remaining = iter(range(number - 1))

    def count_write(call, *_):
        if next(remaining, None) is None:
            raise SimulatedKill
        return call()

    return intercept_store(count_write, ("put", "create", "delete"))


def run_interleaved(seed, *operations):
    """Run `operations` on threads, one at a time. `seed` picks who runs after each request."""
    rng, condition = random.Random(seed), threading.Condition()
    running, local = list(range(len(operations))), threading.local()
    turn, switch_rate = rng.choice(running), rng.choice([0.05, 0.2, 0.6])

    def pass_turn():
        nonlocal turn
        turn = rng.choice(running) if running else None
        condition.notify_all()

    def switch_thread(call, store, key, *content):
        if rng.random() < (0.7 if content else switch_rate):  # races are between a read and a write
            pass_turn()
            condition.wait_for(lambda: turn == local.index)
        return call()

    def run(index):
        local.index = index
        with condition:
            condition.wait_for(lambda: turn == index)
            try:
                return operations[index]()
            finally:
                running.remove(index)
                pass_turn()

    with intercept_store(switch_thread), ThreadPoolExecutor(len(operations)) as pool:
        return list(pool.map(run, range(len(operations))))
