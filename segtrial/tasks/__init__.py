"""Prefect tasks, in a file for each flow. Each calls the library and logs what it returns. None passes an array."""
