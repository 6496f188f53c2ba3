"""Short scripts. Run each from the checkout, as `python -m examples.NAME`."""
