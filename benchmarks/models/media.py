"""Models of images and sound, whose inputs all have one size, against PyTorch's own speed."""

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from serrate import engine_builder  # pyright: ignore[reportMissingImports]

from ..harness.job import Bench, Job, Row
from ..harness.measure import agreement, graphed, relative_error, timed

_WHISPER = {"d_model": 768, "encoder_layers": 12, "encoder_attention_heads": 12}


@dataclass(frozen=True)
class Media:
    name: str
    # Of transformers.
    architecture: str
    config: dict[str, Any]
    shape: tuple[int, ...]

    def model(self, device: str) -> torch.nn.Module:
        import transformers

        model_class = getattr(transformers, self.architecture)
        torch.manual_seed(0)
        with torch.device(device):
            model = model_class(model_class.config_class(**self.config))
        return _LastState(getattr(model, "encoder", model) if len(self.shape) == 3 else model)

    def batch(self, device: str) -> torch.Tensor:
        return torch.randn(self.shape, generator=torch.Generator().manual_seed(1)).to(device)


_SIZES = (
    Media("ResNet-50", "ResNetModel", {}, (64, 3, 224, 224)),
    Media("ViT-B", "ViTModel", {}, (64, 3, 224, 224)),
    Media(
        "Whisper-small's encoder",
        "WhisperModel",
        _WHISPER | {"encoder_ffn_dim": 3072, "decoder_layers": 0},
        (16, 80, 3000),
    ),
)
_TINY_RESNET = {"embedding_size": 8, "hidden_sizes": [32], "depths": [1]}
_TINY = (Media("ResNet-50", "ResNetModel", _TINY_RESNET, (3, 3, 16, 16)),)


class _LastState(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self.eval().requires_grad_(False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).last_hidden_state


def _in_bf16(bench: Bench, work: Media) -> tuple[Any, torch.Tensor]:
    """The peers get their input in bf16, and images with the channels last."""
    model, x = work.model(bench.device).bfloat16(), work.batch(bench.device).bfloat16()
    if x.dim() == 4:
        model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))  # pyright: ignore
    return model, x


def _reference(bench: Bench, work: Media) -> None:
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = work.model(bench.device)(work.batch(bench.device))
    model, x = _in_bf16(bench, work)
    torch.save((exact.cpu(), relative_error(model(x), exact)), bench.folder / f"{work.name}.pt")


def _checked(bench: Bench, work: Media, output: torch.Tensor) -> Row:
    bench.need(f"{work.name} reference")
    row = {"model": work.name, "workload": f"{work.name}, batch {work.shape[0]}"}
    return row | agreement(output, *torch.load(bench.folder / f"{work.name}.pt"))


def _peer(bench: Bench, work: Media, contender: str) -> None:
    model, x = _in_bf16(bench, work)
    call = partial(model, x)
    with torch.no_grad():
        if contender == "torch.compile":
            compiled = torch.compile(model, dynamic=False, options={"compile_threads": 1})
            call = graphed(partial(compiled, x), bench.device)
        row = _checked(bench, work, call())
        with bench.alone():
            bench.record(**row, contender=contender, **timed(call, bench.device))


def _engine(bench: Bench, work: Media) -> None:
    path, x = bench.folder / f"{work.name}.onnx", work.batch(bench.device)
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "batch"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(work.model(bench.device), (x[:2],), str(path), dynamo=False, **names)
    options = {"backend": "torch", "precision": "bf16", "max_batch_size": len(x)}
    # The timed output is compared with Hugging Face's, so the build skips its own check.
    built = engine_builder.build_engine(path, no_check=True, **options)
    with engine_builder.load_engine(built, bench.device) as engine:
        call = partial(engine.run, {"x": x})
        # A shape gets its CUDA graph when it recurs.
        row = _checked(bench, work, [call()["y"] for _ in range(3)][-1])
        with bench.alone():
            bench.record(**row, contender="serrate torch bf16", **timed(call, bench.device))


def media_jobs(tiny: bool) -> list[Job]:
    return [
        job
        for work in (_TINY if tiny else _SIZES)
        for job in (
            Job(f"{work.name} compile", _peer, (work, "torch.compile")),
            Job(f"{work.name} reference", _reference, (work,)),
            Job(f"{work.name} run", _engine, (work,)),
            Job(f"{work.name} eager", _peer, (work, "eager")),
        )
    ]
