"""Models: sequences of built-in layers, Flax modules and pretrained backbones."""
