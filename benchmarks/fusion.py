"""Time a convolution with its pooling and ReLU, forward and backward, fused and in PyTorch.

The table shows for which layers fusing pays. PyTorch has one thread, and its best memory layout.
To hold it to AVX2, set ONEDNN_MAX_CPU_ISA=AVX2 and ATEN_CPU_CAPABILITY=avx2, and give 8 as the
argument. That is the number of floats in a vector.
"""

import sys
import time
from statistics import median

import torch
from torch.nn import functional

from potluck.training.devices import keep_freed_memory
from potluck.training.pooled_convolution import pooled_convolution, vector_widths

REPEATS = 9
LAYERS = [  # images, side, input channels, filters, kernel
    (64, 28, 1, 6, 5),
    (64, 12, 6, 16, 5),
    (10, 14, 32, 64, 5),
    (32, 32, 3, 32, 3),
    (2, 224, 3, 32, 3),
    (32, 16, 32, 64, 3),
    (32, 8, 64, 128, 3),
    (2, 112, 64, 64, 3),
    (32, 8, 128, 256, 3),
    (8, 8, 256, 256, 3),
]


def milliseconds(layer, inputs):
    start = time.process_time()
    output = layer(*inputs)
    torch.autograd.grad(output, [t for t in inputs if t.requires_grad], output)
    return 1000 * (time.process_time() - start)


def compare(lanes, images, side, channels, filters, kernel):
    """Return PyTorch's median time, and the fused layer's. No bias keeps most ReLUs on."""
    x, padding = torch.randn(images, channels, side, side), (kernel // 2, kernel // 2)
    weight = torch.randn(filters, channels, kernel, kernel).to(memory_format=torch.channels_last)
    weight.requires_grad_()
    is_first = channels <= 3  # a first layer's input has no gradient
    last = x.to(memory_format=torch.channels_last, copy=True).requires_grad_(not is_first)
    x.requires_grad_(not is_first)

    def plain(x, weight):
        return functional.max_pool2d(functional.conv2d(x, weight, padding=padding), 2).relu()

    def fused(x, weight):
        return pooled_convolution(x, weight, None, padding, lanes)

    turns = [
        (milliseconds(plain, (last, weight)), milliseconds(fused, (x, weight)))
        for _ in range(REPEATS)
    ]
    return map(median, zip(*turns, strict=True))


if __name__ == "__main__":
    if not vector_widths():
        sys.exit("This needs the extension, and a processor with AVX2.")
    lanes = int(sys.argv[1]) if sys.argv[1:] else vector_widths()[0]
    torch.set_num_threads(1)
    keep_freed_memory()
    print("| Images | Side | Channels | Filters | Kernel | PyTorch, ms | Fused, ms | Ratio |")
    print("| --- " * 8 + "|")
    for layer in LAYERS:
        plain, fused = compare(lanes, *layer)
        print("|", *(f"{size} |" for size in layer), end=" ")
        print(f"{plain:.2f} | {fused:.2f} | {plain / fused:.2f} |")
