import itertools
import os
import secrets
from pathlib import Path

import pytest

_numbers = itertools.count()


def pytest_configure():
    os.environ["TENSHM_NAMESPACE"] = f"pytest-{secrets.token_hex(4)}"
    # The scripts that tests start may run in other folders.
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(x).resolve()) for x in folders if x)


@pytest.fixture
def name():
    """A name that no other test uses."""
    return f"object{next(_numbers)}"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def pandas():
    return pytest.importorskip("pandas")


@pytest.fixture
def pa():
    return pytest.importorskip("pyarrow")
