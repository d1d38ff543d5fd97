"""What is a self-supervised encoder worth? Test accuracy on Fashion-MNIST with some of the labels.

Usage: python benchmarks/few_labels.py FASHION_MNIST_FOLDER RUN

RUN is the folder of a finished run of examples/self-supervised.toml. Each row trains at one site,
from that run's encoder and from random weights.
"""

import argparse
from pathlib import Path

import potluck

RECIPE = Path(__file__).parents[1] / "examples" / "probe.toml"
EPOCHS = {0.01: 10, 0.1: 2}
"""In each round, by the share of the labels."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    options = parser.parse_args()

    def accuracy(model, share=1, **local):
        data = {"root": options.data, "sample": share}
        run = potluck.run(RECIPE, model=model, data=data, local=local, evaluate={"rounds": []})
        return f"{run.metrics['accuracy']:.1%}"

    encoder = {"init": options.run.resolve()}
    print(f"A linear probe on all labels: {accuracy(encoder)}", flush=True)
    for share, epochs in EPOCHS.items():
        tuned, scratch = (
            accuracy(start | {"freeze": False}, share, lr=0.001, epochs=epochs)
            for start in (encoder, {"init": None, "name": "cnn"})
        )
        print(f"{share:.0%} of the labels: {tuned} fine-tuned, {scratch} from scratch", flush=True)


if __name__ == "__main__":
    main()
