"""Anomaly detection from the residuals and the latents of a trained model."""
