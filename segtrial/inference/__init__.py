"""Arrays in, scores out: scan windows, stages and confidence."""
