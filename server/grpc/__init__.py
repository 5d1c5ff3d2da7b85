"""The Open Inference Protocol over gRPC. Only `port.py` imports without the extra `grpc`."""
