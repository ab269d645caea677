"""The backend for GPUs, TPUs and half precision: NHWC arrays and XLA's own convolution.

It replaces layers by subclasses that need fewer kernels and less memory traffic, and use no scatter or gather.
"""
