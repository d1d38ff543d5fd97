"""The segmentation task, which gives each pixel of an image or a volume a class."""
