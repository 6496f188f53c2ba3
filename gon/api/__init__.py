"""The public calls, which compose the core with storage and the applications."""
