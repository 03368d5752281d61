"""A run's folder, identity and records, for segmentation and registration alike."""
