"""A model as an ONNX graph. These modules need the `onnx` extra."""
