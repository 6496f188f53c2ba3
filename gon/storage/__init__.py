"""The files that users keep. None holds code, and loading runs none."""

from gon.storage import runs
from gon.storage.latents import load_latents, save_latents
from gon.storage.models import get_model_path

__all__ = ["get_model_path", "load_latents", "runs", "save_latents"]
