"""Files in, masks and their records out."""
