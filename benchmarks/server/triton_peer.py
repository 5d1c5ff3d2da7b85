"""The trivial model in NVIDIA's Triton server. It runs in an environment with nvidia-pytriton."""

import argparse
from typing import Any

import numpy as np
from pytriton.decorators import batch  # pyright: ignore[reportMissingImports]
from pytriton.model_config import ModelConfig, Tensor  # pyright: ignore[reportMissingImports]
from pytriton.triton import Triton, TritonConfig  # pyright: ignore[reportMissingImports]


@batch
def double(x: np.ndarray) -> dict[str, Any]:
    return {"y": x + x}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--port", "--width", "--max-batch-size", "--instances"):
        parser.add_argument(flag, type=int, required=True)
    options = parser.parse_args()
    config = TritonConfig(
        http_address="127.0.0.1", http_port=options.port, allow_grpc=False, allow_metrics=False
    )
    with Triton(config=config) as triton:
        triton.bind(
            model_name="trivial",
            infer_func=[double] * options.instances,
            inputs=[Tensor(name="x", dtype=np.float32, shape=(options.width,))],
            outputs=[Tensor(name="y", dtype=np.float32, shape=(options.width,))],
            config=ModelConfig(max_batch_size=options.max_batch_size),
        )
        triton.serve()


if __name__ == "__main__":
    main()
