"""A stored graph as ONNX: translate, fuse, then let ONNX Runtime optimise and quantise."""

import os

# ONNX Runtime reports its use to Microsoft, unless it is told this before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
