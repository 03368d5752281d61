"""Prefect tasks, one a file. Each calls the library and logs the result; they pass paths and ids."""
