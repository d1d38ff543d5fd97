"""Tiny vision models with random weights, and images that differ in colour."""

import json

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

COLOURS = {"blue": (40, 60, 200), "green": (40, 190, 60), "red": (200, 50, 40)}
_LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
_NORMALIZATION = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4]}


def write_model(kind, folder):
    torch.manual_seed(0)
    if kind == "timm":
        return write_timm_resnet(folder)
    if kind == "dinov2":  # as on the Hub, it has no head
        model = transformers.Dinov2Model(transformers.Dinov2Config(image_size=48, **_LAYERS))
        processor = transformers.BitImageProcessor(
            size={"shortest_edge": 40}, crop_size=32, **_NORMALIZATION
        )
    elif kind == "vit":
        config = transformers.ViTConfig(
            image_size=32, intermediate_size=32, num_labels=3, initializer_range=0.2, **_LAYERS
        )
        model = transformers.ViTForImageClassification(config)
        processor = transformers.ViTImageProcessor(size=32, **_NORMALIZATION)
    else:
        config = transformers.ResNetConfig(
            embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], layer_type="basic"
        )
        model = transformers.ResNetForImageClassification(config)
        processor = transformers.ConvNextImageProcessor(size=32, **_NORMALIZATION)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def transformers_resnet18():
    """transformers' own ResNet-18, with batch norm that is not the identity."""
    config = transformers.ResNetConfig(
        hidden_sizes=[64, 128, 256, 512], depths=[2] * 4, layer_type="basic"
    )
    torch.manual_seed(0)
    model = transformers.ResNetModel(config).train()
    with torch.no_grad():
        for _ in range(3):
            model(torch.randn(4, 3, 32, 32))
    return model.eval()


def write_timm_resnet(folder):
    """Save the weights of `transformers_resnet18` under timm's names, with a timm configuration."""
    tensors = {"fc.weight": torch.ones(1000, 512), "fc.bias": torch.ones(1000)}
    for name, tensor in transformers_resnet18().state_dict().items():
        *path, kind, leaf = name.split(".")
        layer = "conv" if kind == "convolution" else "bn"
        if path[0] == "embedder":
            tensors[f"{layer}1.{leaf}"] = tensor
            continue
        block = f"layer{int(path[2]) + 1}.{path[4]}"
        if path[5] == "shortcut":
            tensors[f"{block}.downsample.{int(layer == 'bn')}.{leaf}"] = tensor
        else:
            tensors[f"{block}.{layer}{int(path[6]) + 1}.{leaf}"] = tensor
    save_file(tensors, folder / "model.safetensors")
    steps = {"input_size": [3, 32, 32], "crop_pct": 0.8, "interpolation": "bicubic"}
    steps |= {"mean": _NORMALIZATION["image_mean"], "std": _NORMALIZATION["image_std"]}
    config = {"architecture": "resnet18", "num_classes": 1000, "pretrained_cfg": steps}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_images(folder, seed, each=4, side=44):
    """Write a folder for each colour, with noisy images of several oblong sizes."""
    rng = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for number in range(each):
            size = side + rng.integers(0, 30, 2)
            pixels = np.clip(rng.normal(colour, 30, (*size, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder
