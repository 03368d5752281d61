"""A package, so that it is found before the folders named `tests` that some dependencies install."""
