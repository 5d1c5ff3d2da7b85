"""Builds plans with plugins inside, in a process that TensorRT-RTX's parser can add them in.

A build starts such a process for each plan. The tests share one, as starting it takes longest.
"""

import os
import runpy
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
import pytest
from support.kernels.op_worker import Worker

from serrate.engine_builder import build_engine, compiling
from serrate.engine_builder.backends.tensorrt import compile_plans, prepare_onnx
from serrate.engine_builder.backends.tensorrt.library import library, shared_logger
from serrate.engine_builder.format.folder import GRAPH, read_config
from serrate.engine_builder.graph.files import read_graph
from serrate.engine_builder.runtime.parts import main_part
from serrate.plugins.adapters.tensorrt_flavours import parser_environment, parses_plugins
from serrate.plugins.adapters.tensorrt_plugin import Plugin

BUILD_CALLS = (
    "get_output_data_types",
    "get_output_shapes",
    "supports_format_combination",
    "configure_plugin",
    "get_workspace_size",
    "get_fields_to_serialize",
)


@contextmanager
def plugin_parser(folder):
    trt = library()
    if not parses_plugins(trt):
        pytest.skip(f"the parser of {trt.__name__} {trt.__version__} takes no plugins")
    with Worker(interpret=False) as worker:
        with patch.dict(os.environ, parser_environment(trt, folder)):
            worker.call(os.getpid)
        yield worker


def build_plan(model, folder, options):
    """The report's lines, and how often TensorRT called each method of each op's plugin."""
    calls = Counter()

    def counted(name, method):
        def call(plugin, *arguments):
            calls[plugin.plugin_name, name] += 1
            return method(plugin, *arguments)

        return call

    with ExitStack() as stack:
        stack.enter_context(patch.object(compiling, "call_in_child", lambda work, _: work()))
        for name in BUILD_CALLS:
            stack.enter_context(patch.object(Plugin, name, counted(name, getattr(Plugin, name))))
        options = {"backend": "onnxruntime", "no_check": True, **options}
        path = build_engine(model, folder / "e", plan=folder / "model.plan", **options)
    return "\n".join(read_config(path).notes), calls


def compile_inside(path):
    """The engine's core as full TensorRT gets it: with the plugins inside."""
    config = read_config(path)
    return compile_plans(*main_part(read_graph(path / GRAPH), config), path, inside=True)


def parsed_network(model, folder):
    """The outputs' types and shapes, for a file that `prepare_onnx` wrote."""
    trt = library()
    builder = trt.Builder(shared_logger(trt))
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, shared_logger(trt))
    assert parser.parse_from_file(str(prepare_onnx(model, folder / "prepared.onnx")))
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    return [(tensor.dtype.name, tuple(tensor.shape)) for tensor in outputs]


def example_plan(path):
    with patch.object(sys, "path", [*sys.path, str(path.parent)]):
        plan_from_model = runpy.run_path(str(path))["plan_from_model"]
    scores, table = np.zeros((4, 5, 7), np.float32), np.zeros((4, 32), np.float32)
    return bytes(plan_from_model(scores, table, shared_logger(library())))
