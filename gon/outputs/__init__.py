"""Writing results: images, plots, tables, arrays and ONNX graphs."""

from gon.outputs import guard, previews, tables, writing  # noqa: F401
