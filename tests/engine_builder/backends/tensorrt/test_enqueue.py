"""Every plugin's `enqueue`, on raw addresses and TensorRT's own descriptors."""

import pytest
import torch
from support.op_cases.registry import CASES
from support.tensorrt import Memory, assert_matches_reference, needs_any, split_arguments

from serrate.engine_builder.backends.tensorrt.enqueue_step import tensor_descs
from serrate.engine_builder.backends.tensorrt.library import library
from serrate.plugins import OPS
from serrate.plugins.adapters.tensorrt import register_plugins, take_plugin_error
from serrate.plugins.adapters.tensorrt_call import fields_from_arguments
from serrate.plugins.adapters.tensorrt_values import Fields

pytestmark = [pytest.mark.gpu, needs_any]
every_op = pytest.mark.parametrize("name", sorted(OPS))
SIZE = 150
# About 0.2 s of a GPU's clock.
SLOW = 400_000_000


class Call:
    def __init__(self, name, dtype=torch.float16, constant=()):
        trt, self.op, self.dtype = library(), OPS[name], dtype
        self.arguments = CASES[name].arguments(SIZE, "cuda", dtype)
        described, tensors, sizes = split_arguments(self.op, self.arguments, constant)
        fields = Fields(trt, fields_from_arguments(self.op, described))
        made = register_plugins(trt)[name].create_plugin(
            name, fields.collection, trt.TensorRTPhase.RUNTIME
        )
        self.plugin = made.attach_to_context(None)
        self.memory = Memory(self.plugin.call, tensors, sizes)
        torch.cuda.synchronize()

    def enqueue(self, stream):
        sides = (self.memory.inputs, self.memory.outputs)
        self.plugin.enqueue(
            *(tensor_descs(library(), side) for side in sides),
            *([tensor.data_ptr() for tensor in side] for side in sides),
            self.memory.workspace.data_ptr(),
            stream.cuda_stream,
        )

    def draw(self, seed):
        self.arguments = CASES[self.op.name].arguments(SIZE, "cuda", self.dtype, seed)
        return split_arguments(self.op, self.arguments)[1]

    def fill(self, tensors):
        for target, source in zip(self.memory.inputs, tensors, strict=True):
            target.copy_(source)

    def verify(self):
        torch.cuda.synchronize()
        assert_matches_reference(self.op, self.arguments, self.memory.results())
        assert self.memory.guards_are_intact()


@every_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_it_waits_on_its_stream_behind_a_slow_producer_and_the_host_does_not(name, dtype):
    call, side = Call(name, dtype), torch.cuda.Stream()
    call.enqueue(side)
    call.verify()
    fresh = call.draw(seed=1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLOW)
        produced = side.record_event()
        call.fill(fresh)
    call.enqueue(side)
    assert not produced.query()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    call.verify()


@every_op
def test_a_replay_reads_the_new_values(name):
    call, side, graph = Call(name), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    call.enqueue(side)
    with torch.cuda.graph(graph, stream=side):
        call.enqueue(side)
    for seed in (1, 2):
        call.fill(call.draw(seed))
        graph.replay()
        call.verify()


@every_op
def test_garbage_offsets_and_indices_harm_nothing(name):
    call, stream = Call(name), torch.cuda.default_stream()
    torch.manual_seed(0)
    for most in (2 * SIZE, 2**31 - 1, 2**62):
        for tensor in call.memory.inputs:
            if not tensor.is_floating_point():
                limit = min(most, torch.iinfo(tensor.dtype).max)
                tensor.random_(-limit, limit)
        call.enqueue(stream)
    call.fill(call.draw(seed=1))
    call.enqueue(stream)
    call.verify()


def test_contexts_on_two_streams_share_what_was_prepared():
    call = Call("jagged_attention", constant=["bias_table"])
    call.enqueue(torch.cuda.Stream())
    call.verify()
    first, call.plugin = call.plugin, call.plugin.attach_to_context(None)
    call.memory.outputs[0].zero_()
    torch.cuda.synchronize()
    call.enqueue(torch.cuda.Stream())
    call.verify()
    assert call.plugin is not first
    assert call.plugin._prepared and call.plugin._prepared is first._prepared


def test_an_exception_is_kept_for_the_caller():
    call = Call("jagged_attention")
    call.memory.inputs[1] = call.memory.inputs[1][:7]
    with pytest.raises(ValueError, match=r"k's rows and heads, \[7,") as caught:
        call.enqueue(torch.cuda.current_stream())
    assert take_plugin_error() is caught.value
    assert take_plugin_error() is None
