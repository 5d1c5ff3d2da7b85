"""Backends that go wrong. A child process imports them by name, so they are not in a test file."""

import os
import resource
import sys

from serrate.engine_builder.backends.onnxruntime import ONNXRUNTIME
from serrate.engine_builder.backends.tensorrt.backend import TensorRTBackend


class Failing(type(ONNXRUNTIME)):
    def __init__(self, error=None):
        self.error = error

    def compile(self, graph, ranges, folder, config):
        (folder / "0.partial").touch()
        (folder / "scratch").mkdir()
        if self.error is not None:
            raise self.error
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        print("terminate called", file=sys.stderr, flush=True)
        os.abort()


class Mistranslating(TensorRTBackend):
    def compile(self, graph, ranges, folder, config):
        for node in graph.nodes:
            node.op = "Cos" if node.op == "Sin" else node.op
        return super().compile(graph, ranges, folder, config)
