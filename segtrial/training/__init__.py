"""Patches, augmentation, the one training loop, checkpoints, and a file for each method."""
