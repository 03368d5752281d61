"""Prefect flows, one a file. Each reads as its chain of tasks."""

import logging

from segtrial.plugins.loading import load_served

# A run that the Prefect UI starts has no command line to set these. Without the first, its log would show only
# warnings. The second must come before any flow is defined, as that fixes the names which its form offers.
logging.getLogger("segtrial").setLevel(logging.getLogger("segtrial").level or logging.INFO)
load_served()
