"""The search for faster scan windows."""
