"""The fields that a release wrote into a TensorRT plan still describe the same call."""

import pytest

from serrate.plugins import OPS
from serrate.plugins.adapters.tensorrt_call import PluginCall

FIELDS = {"scale": 0.5, "causal": 0, "is_bidirectional": 1, "max_distance": 64}


def test_attention_without_its_later_arguments():
    types = "float16:3,float16:3,float16:3,int32:1,float16:2:constant,bool:1"
    call = PluginCall(OPS["jagged_attention"], FIELDS | {"input_types": types})
    released = ["q", "k", "v", "offsets", "table", 0.5, False, True, 64, "mask"]
    given = call.arguments([name for name in released if isinstance(name, str)], [])
    assert given == [*released, -1, -1, None, 0.0, None] and call.can_prepare


def test_a_required_input_cannot_be_left_out():
    with pytest.raises(ValueError, match="must describe q, k, v, offsets"):
        PluginCall(OPS["jagged_attention"], FIELDS | {"input_types": "float16:3,float16:3"})
