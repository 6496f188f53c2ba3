"""One training loop for any network and loss. Nothing here depends on GONs."""
