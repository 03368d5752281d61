"""segtrial beside PyTorch and MONAI on one GPU, within a time limit. `make bench-gpu` runs it."""
