"""Importing this package registers `torch.ops.tensorrt_llm.*`."""

from .adapters.foreign_ops import register_foreign_op
from .adapters.onnx_node import register_torchscript_symbolic
from .adapters.tensorrt import register_plugins
from .adapters.torch_op import define_torch_op
from .attention.bias import RELATIVE_ATTENTION_BIAS, RELATIVE_POSITION_BIAS
from .attention.disentangled_attention import DISENTANGLED_ATTENTION
from .attention.hstu_mha import DELTA_HSTU_MHA, HSTU_MHA
from .attention.jagged_attention import JAGGED_ATTENTION
from .attention.paged_attention import PAGED_ATTENTION
from .attention.write_pages import WRITE_PAGES
from .broadcast.elementwise import BROADCAST_OPS
from .foreign import FOREIGN_OPS
from .jagged.bmm import JAGGED_DENSE_BMM_BROADCAST_ADD
from .jagged.concat_split import CONCAT_2D_JAGGED, SPLIT_2D_JAGGED
from .jagged.jagged_embedding_bag import JAGGED_EMBEDDING_BAG
from .jagged.lengths_to_offsets import LENGTHS_TO_OFFSETS
from .jagged.padding import DENSE_TO_JAGGED, JAGGED_TO_PADDED_DENSE
from .jagged.position_encoder import ADD_TIMESTAMP_POSITIONAL_EMBEDDINGS
from .jagged.quantized_rows import quantize_table
from .jagged.reductions import JAGGED_BROADCAST, JAGGED_SOFTMAX, JAGGED_SUM
from .jagged.table_batched_embedding_bag import TABLE_BATCHED_EMBEDDING_BAG
from .lanes import LANE_OPS
from .op import OPS, Op
from .sparse import SPARSE_OPS

__all__ = ["OPS", "quantize_table", "register_plugins"]


def register(op: Op) -> None:
    """Make `op` a torch op and an ONNX node. `register_plugins` makes it a TensorRT plugin."""
    define_torch_op(op)
    register_torchscript_symbolic(op)
    OPS[op.name] = op


for _op in (
    RELATIVE_ATTENTION_BIAS,
    RELATIVE_POSITION_BIAS,
    JAGGED_ATTENTION,
    DISENTANGLED_ATTENTION,
    PAGED_ATTENTION,
    WRITE_PAGES,
    HSTU_MHA,
    DELTA_HSTU_MHA,
    JAGGED_DENSE_BMM_BROADCAST_ADD,
    CONCAT_2D_JAGGED,
    DENSE_TO_JAGGED,
    JAGGED_EMBEDDING_BAG,
    JAGGED_TO_PADDED_DENSE,
    LENGTHS_TO_OFFSETS,
    SPLIT_2D_JAGGED,
    TABLE_BATCHED_EMBEDDING_BAG,
    ADD_TIMESTAMP_POSITIONAL_EMBEDDINGS,
    JAGGED_BROADCAST,
    JAGGED_SOFTMAX,
    JAGGED_SUM,
    *BROADCAST_OPS,
    *LANE_OPS,
    *SPARSE_OPS,
):
    register(_op)
for _name, _translate in FOREIGN_OPS.items():
    register_foreign_op(_name, _translate)
