"""Programs that convert a framework's file to ONNX. They import neither TVM nor this package.

Their arguments are the source, the destination, the format, and the inputs' shapes as JSON.
If one fails, the last line of its standard error says why.
"""
