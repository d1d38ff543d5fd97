"""Write `model.onnx`, and a README that says how to run it."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from potluck.core.setup import Agreement
from potluck.tasks.inputs import agreed_inputs
from potluck.tasks.onnx.columns import OnnxColumn
from potluck.tasks.onnx.graph import DOUBLE, FLOAT, INT64, STRING, OnnxGraph
from potluck.tasks.onnx.predictors import apply_forest, apply_network
from potluck.tasks.preparation.preparation import Preparation
from potluck.tasks.targets import agreed_target
from potluck.tasks.trees.forest import Forest

ONNX_FILE = "model.onnx"

_README = """\
# A model trained with Potluck, as ONNX

It needs only an ONNX runtime. `MODEL_CARD.md` says what it was trained on, and how well it did.

onnxruntime sends usage data to Microsoft, unless the environment has `ORT_DISABLE_TELEMETRY=1`.

```python
import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession("model.onnx")
{feed}
names = [output.name for output in session.get_outputs()]
predictions = dict(zip(names, session.run(None, inputs)))
```

## Inputs

{inputs}

## Outputs

Each output has one value for each row, and is named as in `potluck predict`: {outputs}.
"""
_TABLE_FEED = """\
# `table` is a DataFrame, or a dict with a list for each column.
types = {"tensor(double)": np.float64, "tensor(string)": str}
inputs = {i.name: np.asarray(table[i.name], types[i.type]) for i in session.get_inputs()}"""
_TABLE_INPUTS = """\
Each input is one column, with a value for each row. The graph scales and encodes the values
itself. A missing number is NaN, and missing text is "". A category may be spelled as below, in
lower case, in upper case, or with capital first letters. Any other text counts as missing, so
remove spaces around it first.
"""
_IMAGE_FEED = """\
# `images` is a list of Pillow images.
resized = [image.convert("{mode}").resize(({width}, {height}), 2) for image in images]  # bilinear
inputs = {{"image": np.stack([np.atleast_3d(image) for image in resized]).astype(np.float32)}}"""
_BACKBONE_FEED = """\
from PIL import Image

{resize}

# `images` is a list of Pillow images.
inputs = {{"image": np.stack([resize(image) for image in images]).astype(np.float32)}}"""
_IMAGE_INPUTS = """\
The input `image` is float32 of shape [rows, {height}, {width}, {channels}]: rows, height, width and
channels. Its pixels lie from 0 to 255, and the graph scales them. Decode each image, turn it
upright, make transparent parts white, and resize it first, because the graph does none of these."""

_SCAN_FEED = """\
# `images` is an array of images with their channels first, prepared as below.
inputs = {"image": 255 * np.moveaxis(images, 1, -1).astype(np.float32)}"""
_SCAN_INPUTS = """\
The input `image` is float32 of shape [rows, {height}, {width}, {channels}]: rows, height, width and
channels. Prepare each image as follows, put its channels last, and multiply it by 255.

{preparation}"""


def write_onnx(
    model: nn.Module | Forest, agreed: Agreement, preparation: Preparation, folder: Path
) -> None:
    """Write a network or boosted trees into a folder, with the preparation of their inputs."""
    target = agreed_target(agreed["target"])
    names = list(target.predictions(torch.zeros(1, target.widths[0])))
    if agreed["target"]["kind"] == "multi-label":
        names.remove("prediction")  # it is text that joins any number of labels
    graph = OnnxGraph(names)
    if agreed["inputs"]["kind"] == "image":
        inputs, words = _image_inputs(graph, agreed["inputs"])
    else:
        inputs, words = _table_inputs(
            graph, agreed["inputs"], preparation, isinstance(model, Forest)
        )
    if isinstance(model, Forest):
        outputs, width = apply_forest(graph, model, inputs)
    else:
        outputs, width = apply_network(graph, model, inputs, agreed_inputs(agreed["inputs"]).shape)
    _add_outputs(graph, graph.apply("Cast", outputs, to=DOUBLE), width, agreed["target"], names)
    graph.save(folder / ONNX_FILE)
    readme = _README.format(**words, outputs=", ".join(f"`{name}`" for name in names))
    (folder / "README.md").write_text(readme, encoding="utf-8")


def _table_inputs(
    graph: OnnxGraph, agreed: Agreement, preparation: Preparation, for_trees: bool
) -> tuple[str, dict[str, str]]:
    """Add an input for each column. Return the model's inputs, and the README's words on them."""
    columns = [OnnxColumn(graph, feature, preparation) for feature in agreed["features"]]
    parts = [
        graph.apply("Cast", graph.as_column(column.values()), to=FLOAT)
        if for_trees
        else column.encoded()
        for column in columns
    ]
    lines = [_TABLE_INPUTS, *(column.describe() for column in columns)]
    if steps := preparation.describe():
        lines.append(
            "\nThe training rows were prepared as follows. The graph changes values in the same "
            "way. It renames no column, and it leaves out no row.\n"
        )
        lines += [f"- {step}" for step in steps]
    return graph.apply("Concat", *parts, axis=1), {"feed": _TABLE_FEED, "inputs": "\n".join(lines)}


def _image_inputs(graph: OnnxGraph, agreed: Agreement) -> tuple[str, dict[str, str]]:
    """Add the input for images. Return the network's inputs, and the README's words on them."""
    shape = {side: agreed[side] for side in ("height", "width", "channels")}
    pixels = graph.add_input("image", FLOAT, list(shape.values()))
    pixels = graph.apply("Transpose", pixels, perm=[0, 3, 1, 2])
    feed = _IMAGE_FEED.format(mode="L" if shape["channels"] == 1 else "RGB", **shape)
    if steps := agreed_inputs(agreed).preprocessing:
        feed = _BACKBONE_FEED.format(resize=steps.resizing_source())
    words = {"feed": feed, "inputs": _IMAGE_INPUTS.format(**shape)}
    if "intensity" in agreed or "slices" in agreed:
        preparation = agreed_inputs(agreed).instructions()
        if steps:
            preparation += " Leave out the normalisation, which the graph does."
        words = {
            "feed": _SCAN_FEED,
            "inputs": _SCAN_INPUTS.format(**shape, preparation=preparation),
        }
    return graph.apply("Div", pixels, graph.constant(255, np.float32)), words


def _add_outputs(
    graph: OnnxGraph, outputs: str, width: int, target: Agreement, names: list[str]
) -> None:
    """Turn the model's outputs into predictions, with an output for each of `names`."""
    if target["kind"] == "values":
        scales, means = ([column[key] for column in target["columns"]] for key in ("scale", "mean"))
        values = graph.apply("Mul", outputs, graph.constant(scales))
        values = graph.apply("Add", values, graph.constant(means))
    elif target["kind"] == "multi-label":
        values = graph.apply("Sigmoid", outputs)
    else:
        if width == 1:  # the only output is the second class's logit, and the first class's is 0
            outputs = graph.apply("Mul", outputs, graph.constant([0, 1]))
        values = graph.apply("Softmax", outputs, axis=1)
        is_text = isinstance(target["labels"][0], str)
        labels = graph.constant(target["labels"], object if is_text else np.int64)
        chosen = graph.apply("Gather", labels, graph.apply("ArgMax", values, axis=1, keepdims=0))
        graph.add_output(names[0], chosen, STRING if is_text else INT64)
        names = names[1:]
    for index, name in enumerate(names):
        column = graph.apply("Gather", values, graph.constant(index, np.int64), axis=1)
        graph.add_output(name, column, DOUBLE)
