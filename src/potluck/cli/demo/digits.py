"""The demo's data: the UCI handwritten digits (Alpaydin and Kaynak) that scikit-learn ships."""

from pathlib import Path
from typing import Any

from sklearn.datasets import load_digits


def load(path: Path) -> tuple[Any, Any]:
    digits = load_digits()
    return (digits.images / 16).astype("float32"), digits.target
