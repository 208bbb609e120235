"""Starting pools beside a busy server and a training thread, whose locks a fork could inherit.

TENSHM_TEST_FORKS=1000 gives the long run.
"""

import os

import pytest
from support import run_script

FORKS = int(os.environ.get("TENSHM_TEST_FORKS", 10))

PROGRAM = """
import faulthandler, logging, threading, torch, tenshm.torch

DEVICE, FORKS = {device!r}, {forks}
sys.stdout.reconfigure(line_buffering=True)
logging.basicConfig(filename=os.devnull, level=logging.INFO)
report = os.dup(1)
os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

def network():
    layers = torch.nn.Linear(64, 256), torch.nn.Dropout(), torch.nn.Linear(256, 4)
    return torch.nn.Sequential(*layers).to(DEVICE)

def use_every_lock():
    noise = torch.randn(512, 64) + torch.from_numpy(np.random.rand(512, 64)).float()
    square = np.random.rand(200, 200)
    print((square @ square).sum())
    logging.info("a step")
    return noise

def train():
    loss = student(use_every_lock().to(DEVICE)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

def repeat(name, step):
    while not done.is_set():
        step()
        steps[name] += 1

def task():
    use_every_lock()
    return shared(row)

teacher, student, row = network().eval(), network(), torch.ones(64)
optimizer = torch.optim.SGD(student.parameters(), 0.01)
expected = teacher(row.to(DEVICE)).detach().cpu()
shared = tenshm.torch.share(teacher, example=row)
done, steps = threading.Event(), dict(training=0, calls=0)
threads = [
    threading.Thread(target=repeat, args=args, daemon=True)
    for args in [("training", train), ("calls", lambda: shared(torch.rand(32, 64)))]
]
train()
for thread in threads:
    thread.start()
for _ in range(FORKS):
    faulthandler.dump_traceback_later(30, exit=True)
    with tenshm.Pool(1) as pool:
        assert torch.allclose(pool.apply(task), expected, atol=1e-4)
done.set()
for thread in threads:
    thread.join()
os.write(report, b"%d" % min(steps.values()))
"""


def test_a_worker_can_log_and_print_though_another_thread_was_doing_so():
    run_script("""
        import logging, threading
        logging.basicConfig(filename=os.devnull, level=logging.INFO)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        done = threading.Event()

        def write():
            logging.info("a line")
            print("a line", flush=True)

        def keep_writing():
            while not done.is_set():
                write()

        threading.Thread(target=keep_writing).start()
        try:
            for _ in range(15):
                with tenshm.Pool(1) as pool:
                    pool.submit(write).result(20)
        finally:
            done.set()
    """)


@pytest.mark.timeout(60 + FORKS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_forking_beside_a_busy_server_and_a_training_never_hangs(torch, device):
    if device == "cuda" and not torch.cuda.device_count():
        pytest.skip("no GPU")
    steps = run_script(PROGRAM.format(device=device, forks=FORKS), timeout=50 + FORKS)
    assert int(steps) > 0
