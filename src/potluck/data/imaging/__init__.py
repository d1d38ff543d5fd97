"""Read single images and masks (pictures, NIfTI and DICOM) as NumPy arrays with their geometry."""
