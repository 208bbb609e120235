"""A pool in a real Jupyter kernel, whose cells redefine what the workers run."""

import textwrap

import pytest

manager = pytest.importorskip("jupyter_client.manager")

DEFINE = """
    class Model:
        def __call__(self, x):
            return x * {factor} + shift

    def task(model, x):
        return model(x)
"""
CALL = "print(pool.starmap(task, [(Model(), 1), (Model(), 2)]), type(pool.apply(Model)) is Model)"


@pytest.fixture
def run_cell(tmp_path, monkeypatch):
    for variable in "IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR":
        monkeypatch.setenv(variable, str(tmp_path))
    kernel = manager.KernelManager(transport="ipc", ip=str(tmp_path / "socket"))
    kernel.start_kernel()
    client = kernel.client()

    def run(code):
        messages = []
        reply = client.execute_interactive(
            textwrap.dedent(code), timeout=30, output_hook=messages.append
        )
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        return "".join(x["content"]["text"] for x in messages if x["msg_type"] == "stream")

    try:
        client.start_channels()
        client.wait_for_ready(50)
        yield run
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_cells_that_are_edited_and_run_again_reach_the_workers(run_cell):
    run_cell("import tenshm")
    for options in "", "threads=2", "start='spawn'":
        run_cell("shift = 0")
        run_cell(DEFINE.format(factor=1))
        run_cell(f"pool = tenshm.Pool(2, {options})")
        assert run_cell(CALL) == run_cell(CALL) == "[1, 2] True\n"
        run_cell(DEFINE.format(factor=10))
        assert run_cell(CALL) == "[10, 20] True\n"
        run_cell("shift = 5")
        assert run_cell(CALL) == "[15, 25] True\n"
    run_cell("pool.close(); pool.join()")
