"""Handles follow a server's name through a restart or a replacement."""

import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
from support import FORK, Gate, eventually, forked, names, running_script

import tenshm
from tenshm import Client, SharedModel, serve

ROW = np.zeros(3, np.float32)


def double(x):
    return 2 * x


@pytest.fixture
def share_scale(torch):
    """Shares a model that multiplies by `factor`."""
    share = pytest.importorskip("tenshm.torch").share

    def start(factor, **options):
        model = torch.nn.Linear(1, 1, bias=False)
        model.weight.data.fill_(factor)
        return share(model, torch.zeros(1), **options)

    return start


def test_client_learns_of_a_death_and_finds_the_next_server(name):
    with running_script(f"tenshm.serve({name!r}, lambda x: os.kill(os.getpid(), 9)).wait()"):
        client = Client(name, timeout=20)
        with pytest.raises(tenshm.PeerDied):
            client([1])
    with serve(name, double):
        assert client([1]).tolist() == [2]


@pytest.mark.parametrize("retries", [0, 1])
def test_call_that_was_running_at_a_kill_is_repeated_only_with_retries(name, retries):
    code = f"""
        def hang(x):
            print(flush=True)
            time.sleep(60)
        tenshm.serve({name!r}, hang, retries={retries}).wait()
    """
    with running_script(code) as owner:
        client = Client(name, timeout=20)
        running = client.submit([1])
        owner.stdout.readline()
        waiting = client.submit([2])
        owner.kill(), owner.wait()
    with serve(name, double, retries=retries):
        assert waiting.result(20).tolist() == [4]
        if retries:
            assert running.result(20).tolist() == [2]
        else:
            assert type(running.exception(20)) is tenshm.PeerDied


def test_replaced_server_answers_the_calls_that_it_has_and_its_wait_returns(name):
    gate = Gate()
    with serve(name, gate) as old, Client(name) as client:
        early = gate.block(client, [1])
        with serve(name, double, replace=True) as new:
            gate.opened.set()
            old.wait()
            assert early.result().tolist() == [1]
            assert client([1]).tolist() == old([1]).tolist() == [2]
            assert client.id == new.id


@pytest.mark.parametrize("row", [ROW + 1, [1, 1, 1]])
def test_client_learns_a_new_interface_before_it_sends(name, row):
    with serve(name, lambda x: x + x.ndim):
        client = Client(name)
        assert client(row).tolist() == [2, 2, 2]
    with serve(name, lambda x: x + x.ndim, example=ROW):
        assert client(row).tolist() == [3, 3, 3]
    with serve(name, lambda items: items, objects=True):
        assert client({"not": "arrays"}) == {"not": "arrays"}


def test_pickle_follows_a_name(name):
    with serve(name, abs) as server:
        sent = pickle.dumps(server)
    with serve(name, double):
        assert pickle.loads(sent)([1]).tolist() == [2]


def test_handle_to_an_unnamed_model_never_reaches_another(share_scale):
    with share_scale(1) as model:
        sent = pickle.dumps(model)
        copy = pickle.loads(sent)
        state = copy.state_dict()
    with share_scale(2, name=model.name) as other:
        uses = [lambda: copy(np.ones(1))] * 2
        for use in *uses, lambda: pickle.loads(sent), lambda: copy.load_state_dict(state):
            with pytest.raises(FileNotFoundError, match="has been replaced"):
                use()
        assert other.stats()["requests"] == 0


def test_models_handle_follows_its_name_with_its_weights(name, share_scale, torch):
    x = np.ones(1, np.float32)
    with share_scale(1, name=name) as old, SharedModel.open(name) as model:
        with share_scale(2, name=name, replace=True) as new:
            assert model.state_dict()["weight"] == 2
            old.wait()
            assert model(x) == 2
            assert model.load_state_dict({"weight": torch.full((1, 1), 3.0)}) == 2
            assert new(x) == 3
        with pytest.raises((tenshm.PeerDied, FileNotFoundError)):
            model(x)
        with share_scale(4, name=name):
            assert model(x) == 4


def test_call_during_which_a_models_owner_is_killed_is_repeated_once(name, torch):
    begun = FORK.RawValue("i")

    class Hanging(torch.nn.Module):
        def forward(self, x):
            if (x == 666).any():
                begun.value += 1
                threading.Event().wait()
            return x

    class Identity(torch.nn.Module):
        def forward(self, x):
            return x

    def own(_):
        share(Hanging(), torch.zeros(1), name=name, replace=True).wait()

    share = pytest.importorskip("tenshm.torch").share
    with forked(own):
        model = SharedModel.open(name, 20)
        call = model.submit(np.float32([666]))
        eventually(lambda: begun.value == 1)
    with forked(own):
        SharedModel.open(name, 20)
        eventually(lambda: call.done() or begun.value == 2)
        assert not call.done(), call.exception()
    with share(Identity(), torch.zeros(1), name=name, replace=True):
        assert type(call.exception(20)) is tenshm.PeerDied
        assert model(np.float32([666])) == 666


def test_caller_of_a_model_with_state_is_told_once_of_a_new_owner(name, torch):
    class Counter(torch.nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x + self.calls

    def start():
        with pytest.warns(UserWarning, match="keep state"):
            return share(Counter(), torch.zeros(1), name=name, replace=True)

    share, x = pytest.importorskip("tenshm.torch").share, np.zeros(1, np.float32)
    with start() as old, SharedModel.open(name) as model:
        assert [model(x), model(x)] == [1, 2]
        with start():
            old.wait()
            with pytest.raises(tenshm.PeerDied):
                model(x)
            assert model(x) == 1


def mapped_files():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "/dev/shm" in line}


def test_hundred_replacements_under_load_fail_no_call_and_leave_nothing(name, share_scale):
    count = 101
    before, threads, factors = names(), threading.active_count(), FORK.RawArray("i", 2)
    owner = share_scale(1, name=name)

    def work(rank):
        model, x = SharedModel.open(name), np.float32([[1], [rank + 2]])
        while factors[rank] < count:
            answers = [call.result() for call in [model.submit(x) for _ in range(8 * rank)]]
            for answer in *answers, model(x):
                assert (answer == answer[0] * x).all() and answer[0] >= factors[rank]
            factors[rank] = int(answer[0, 0])
        assert len(mapped_files()) <= mapped + 1  # the last server

    mapped = len(mapped_files())
    with forked(work, 2) as workers:
        for factor in range(2, count + 1):
            old, owner = owner, share_scale(factor, name=name, replace=True)
            old.wait()
            old.close()
            eventually(lambda: min(factors) == factor or any(w.exitcode for w in workers))  # noqa: B023
            assert not any(worker.exitcode for worker in workers)
        for worker in workers:
            worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0]
    owner.close()
    assert len(mapped_files()) <= mapped
    assert names() <= before and threading.active_count() <= threads


def test_caller_of_a_stateful_function_is_told_once_of_a_new_server(name):
    with tenshm.serve(name, lambda x: x + 1, stateful=True), tenshm.Client(name) as client:
        assert client([1]) == [2]
        with tenshm.serve(name, lambda x: x + 2, stateful=True, replace=True):
            with pytest.raises(tenshm.PeerDied, match="state"):
                client([1])
            assert client([1]) == [3]
