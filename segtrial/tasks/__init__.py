"""Prefect tasks, one a file. Each calls the library and logs what it returns. None passes an array."""
