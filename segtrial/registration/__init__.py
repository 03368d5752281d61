"""VoxelMorph: learn to align pairs of scans, and carry masks from one to the other."""
