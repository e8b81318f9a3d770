"""A stored graph as ONNX: translate, fuse, then let ONNX Runtime optimise and quantise."""
