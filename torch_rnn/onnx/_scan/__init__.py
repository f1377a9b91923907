"""Writes a step, as docs/steps.md defines it, as ONNX's Scan node. Only `to_ir` needs the onnx packages."""
