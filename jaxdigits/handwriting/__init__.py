"""Converting scans and photos of handwriting to the format of the training images."""
