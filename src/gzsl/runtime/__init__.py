"""Devices, threads, processes, the training loop and its checkpoints."""
