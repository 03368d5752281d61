"""segtrial beside MONAI, stage by stage. `make bench` runs it."""
