"""Prefect flows, one a file."""

import logging

# A run that the Prefect UI starts has no command line to set this, and its log would show only warnings.
logging.getLogger("segtrial").setLevel(logging.getLogger("segtrial").level or logging.INFO)
