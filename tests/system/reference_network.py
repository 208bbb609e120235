#!/usr/bin/env python3
"""Check `tenshm eval` against PyTorch's results for a trained network, on Fashion-MNIST.

Run it from the build folder. FOLDER holds fashion-mlp.safetensors and, computed from it in
float64, fashion-mlp-logits.npy.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

ROWS, CORRECT, LOSS = 10_000, 8_739, 0.341035


def tenshm(*arguments):
    command = ["tools/tenshm", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=120).stdout


def check(options, start):
    with tempfile.NamedTemporaryFile(suffix=".npy") as out:
        model = ["--input-scale=1/255", "--activation=relu", f"--device={options.device}"]
        job = ["--input=x", "--labels=y", "--workers=100", f"--start={start}", f"--out={out.name}"]
        report = json.loads(tenshm("eval", "mlp", "test", *model, *job, "--json"))
        logits = np.load(out.name)
    reference = np.load(options.folder / "fashion-mlp-logits.npy")
    print(f"{start}: {report}; logits within {np.abs(logits - reference).max():.1e}")
    assert (report["rows"], report["correct"]) == (ROWS, CORRECT)
    assert abs(report["loss"] - LOSS) < 1e-5
    np.testing.assert_allclose(logits, reference, rtol=0, atol=1e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--images", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--device", default="auto", help="for the weights and the server")
    parser.add_argument("--data-device", default="cpu", help="for the dataset")
    options = parser.parse_args()

    os.environ["TENSHM_NAMESPACE"] = f"reference-{os.getpid()}"
    images = f"x={options.images}/t10k-images-idx3-ubyte.gz"
    labels = f"y={options.images}/t10k-labels-idx1-ubyte.gz"
    model = options.folder / "fashion-mlp.safetensors"
    tenshm("load", "test", images, labels, f"--device={options.data_device}")
    try:
        tenshm("publish", "mlp", model, f"--device={options.device}")
        check(options, "spawn")
        check(options, "fork")
    finally:
        tenshm("rm", "test", "mlp")


if __name__ == "__main__":
    main()
