"""From an ONNX file to a model.

reading -> translation (operators, functions) -> layers -> meaning -> fusion -> model, checked by reference
"""
