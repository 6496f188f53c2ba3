"""Training a GON: its data, settings, batches and prior. gon/api/train.py composes them."""
