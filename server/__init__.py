"""Serves engines over HTTP and gRPC. The entry point is `serve-engine`."""
