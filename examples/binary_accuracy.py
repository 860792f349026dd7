"""Compares float, plain binary and staged training of the network in binary.py, at equal steps.

python examples/binary_accuracy.py --data /usr/share/datasets/fashion-mnist
"""

import argparse
import statistics
from pathlib import Path

import data
from binary import METHODS, accuracy, train

import syncnorm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of IDX files; scikit-learn's digits by default")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()

    images, held_out = data.load(arguments.data)
    for method in METHODS:
        networks = [train(method, images, arguments.steps, seed) for seed in arguments.seeds]
        if syncnorm.init().rank == 0:
            results = [100 * accuracy(network, held_out) for network in networks]
            each = "  ".join(f"{result:.2f}" for result in results)
            print(f"{method:8}{each}  mean {statistics.mean(results):.2f}", flush=True)


if __name__ == "__main__":
    main()
