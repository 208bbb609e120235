"""CPython's own tests of multiprocessing.Pool, from the interpreter's copy, on tenshm's."""

import functools
import multiprocessing
import unittest

import pytest

import tenshm

cpython = pytest.importorskip("test._test_multiprocessing")

# The tests that are left out, and why.
EXCEPTIONS = {
    "test_make_pool": "it reads the private list Pool._pool; test_pool.py checks the rest",
    "test_pool_worker_lifetime": "it reads Pool._pool too; test_pool.py checks the renewal",
    "test_resource_warning": "it sets the private Pool._state, and a dropped pool just ends",
    "test_unpickleable_result": "its result is a lambda, which tenshm can send",
    "test_worker_finalization_via_atexit_handler_of_multiprocessing": (
        "it runs a script that imports multiprocessing's own Pool"
    ),
    "test_manager_initializer": "it starts multiprocessing's own Manager, and uses no pool",
}


class OnTenshm(cpython.ProcessesMixin):
    Pool = staticmethod(tenshm.Pool)

    @classmethod
    def tearDownClass(cls):
        pass


class TestPool(cpython._TestPool, OnTenshm, unittest.TestCase):
    pass


class TestPoolWithThreads(TestPool):
    Pool = staticmethod(functools.partial(tenshm.Pool, threads=1, start="fork"))


class TestWorkerErrors(cpython._TestPoolWorkerErrors, OnTenshm, unittest.TestCase):
    pass


class TestWorkerLifetime(cpython._TestPoolWorkerLifetime, OnTenshm, unittest.TestCase):
    pass


class TestInitializers(cpython.TestInitializers):
    pass


@pytest.fixture(autouse=True)
def adapt_to_tenshm(request, monkeypatch):
    if reason := EXCEPTIONS.get(request.node.name):
        pytest.skip(reason)
    monkeypatch.setattr(multiprocessing, "Pool", tenshm.Pool)
    monkeypatch.setattr(multiprocessing, "Manager", tenshm.Manager)
