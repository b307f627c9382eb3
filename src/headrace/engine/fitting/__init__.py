"""Fits a launch to the model and the devices: its options, its kernels and the pools' sizes."""
