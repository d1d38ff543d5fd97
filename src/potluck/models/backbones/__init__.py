"""Pretrained networks for images (backbones), from transformers or from timm."""
