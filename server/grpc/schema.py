"""The protocol's messages, with only the fields that the server reads or writes.

The wire carries a field's number and type, never a name. So one message here stands for all the
protocol's messages of the same form, and its fields have the names that `core` gives them.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "inference.GRPCInferenceService"
# Triton's model configuration gives a type as its place in this list.
CONFIG_TYPES = [
    f"TYPE_{name}"
    for name in (
        *("INVALID", "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32"),
        *("INT64", "FP16", "FP32", "FP64", "STRING", "BF16"),
    )
]

# A field is "NAME: TYPE", where "[]" means repeated, and "?" one of a choice.
_MESSAGES: dict[str, dict[int, str]] = {
    "Empty": {},
    "Flag": {1: "value: bool"},
    "ModelName": {1: "name: string", 2: "version: string"},
    "ServerMetadata": {1: "name: string", 2: "version: string", 3: "extensions: string[]"},
    "ModelMetadata": {
        1: "name: string",
        2: "versions: string[]",
        3: "platform: string",
        4: "inputs: Tensor[]",
        5: "outputs: Tensor[]",
    },
    "Request": {
        1: "model_name: string",
        2: "model_version: string",
        3: "id: string",
        4: "parameters: Parameter[]",
        5: "inputs: Tensor[]",
        6: "outputs: WantedOutput[]",
        7: "raw_input_contents: bytes[]",
    },
    "Reply": {
        1: "model_name: string",
        2: "model_version: string",
        3: "id: string",
        5: "outputs: Tensor[]",
        6: "raw_output_contents: bytes[]",
    },
    "Tensor": {
        1: "name: string",
        2: "datatype: string",
        3: "shape: int64[]",
        4: "parameters: Parameter[]",
        5: "contents: Contents",
    },
    "Contents": {
        1: "bool_contents: bool[]",
        2: "int_contents: int32[]",
        3: "int64_contents: int64[]",
        4: "uint_contents: uint32[]",
        5: "uint64_contents: uint64[]",
        6: "fp32_contents: float[]",
        7: "fp64_contents: double[]",
        8: "bytes_contents: bytes[]",
    },
    "WantedOutput": {1: "name: string", 2: "parameters: Parameter[]"},
    # On the wire, a map is a list of such pairs.
    "Parameter": {1: "key: string", 2: "value: Value"},
    "Value": {
        1: "flag: bool?",
        2: "signed: int64?",
        3: "text: string?",
        4: "real: double?",
        5: "unsigned: uint64?",
    },
    "ConfigReply": {1: "config: Config"},
    "Config": {
        1: "name: string",
        2: "platform: string",
        4: "max_batch_size: int32",
        5: "input: ConfigInput[]",
        6: "output: ConfigOutput[]",
        11: "dynamic_batching: Empty",
    },
    "ConfigInput": {1: "name: string", 2: "data_type: int32", 4: "dims: int64[]"},
    "ConfigOutput": {1: "name: string", 2: "data_type: int32", 3: "dims: int64[]"},
    "StatisticsReply": {1: "model_stats: Statistics[]"},
    "Statistics": {
        1: "name: string",
        2: "version: string",
        3: "last_inference: uint64",
        4: "inference_count: uint64",
        5: "execution_count: uint64",
        6: "inference_stats: Stages",
    },
    "Stages": {
        1: "success: Total",
        2: "fail: Total",
        3: "queue: Total",
        4: "compute_input: Total",
        5: "compute_infer: Total",
        6: "compute_output: Total",
        7: "cache_hit: Total",
        8: "cache_miss: Total",
    },
    "Total": {1: "count: uint64", 2: "ns: uint64"},
    "IndexRequest": {2: "ready: bool"},
    "Index": {1: "models: IndexRow[]"},
    "IndexRow": {1: "name: string", 2: "version: string", 3: "state: string"},
    "LoadRequest": {2: "model_name: string", 3: "parameters: Parameter[]"},
}


def _message_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="serrate", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, text in fields.items():
            field_name, kind = text.rstrip("[]?").split(": ")
            field = message.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if text.endswith("[]") else field.LABEL_OPTIONAL
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            if text.endswith("?"):
                field.oneof_index = 0
                if not message.oneof_decl:
                    message.oneof_decl.add(name="choice")
    # A pool of our own cannot clash with a client's messages in the same process.
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


MESSAGES = _message_classes()
