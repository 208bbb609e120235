"""CPython's own tests of multiprocessing.Manager, from the interpreter's copy, on tenshm's."""

import multiprocessing.managers
import unittest

import pytest
from support import FORK

import tenshm

cpython = pytest.importorskip("test._test_multiprocessing")

# The classes and the single tests that are left out, and why.
NO_POOL = "the Manager makes no Pool, which needs a server to own it; use tenshm.Pool"
NO_SET = "the Manager makes no set, which Python 3.14 added; use a dict's keys"
EXCEPTIONS = {
    "_TestPool": NO_POOL,
    "test_pool": NO_POOL,
    "test_set": NO_SET,
    "test_set_init": NO_SET,
    "test_set_contain_all_method": NO_SET,
    "test_dict_iter": "a loop goes over the keys as they were at its start, so it never raises",
    "test_repr": "it expects the name of multiprocessing's own class, EventProxy",
    "_TestMyManager": "it registers its own classes with a BaseManager's server",
    "_TestRemoteManager": "it connects to a BaseManager's server over a socket",
    "_TestManagerRestart": "it restarts a BaseManager's server on the same address",
}


class OnTenshm(cpython.ManagerMixin):
    Process = FORK.Process

    @classmethod
    def setUpClass(cls):
        cls.manager = tenshm.Manager()

    @classmethod
    def tearDownClass(cls):
        cls.manager.shutdown()


class TestSyncManagerTypes(cpython.TestSyncManagerTypes):
    def setUp(self):
        self.manager, self.proc = tenshm.Manager(), None


@pytest.fixture(autouse=True)
def adapt_to_tenshm(request, monkeypatch):
    if reason := EXCEPTIONS.get(request.node.name):
        pytest.skip(reason)
    monkeypatch.setattr(multiprocessing, "Process", FORK.Process)
    monkeypatch.setattr(multiprocessing.managers, "DictProxy", tenshm.Dict)
    monkeypatch.setattr(multiprocessing.managers, "ListProxy", type(tenshm.Manager().list()))


globals().update(
    (name[1:], type(name[1:], (base, OnTenshm, unittest.TestCase), {"__module__": __name__}))
    for name, base in vars(cpython).items()
    if name.startswith("_Test")
    and "manager" in getattr(base, "ALLOWED_TYPES", ())
    and name not in EXCEPTIONS
)
