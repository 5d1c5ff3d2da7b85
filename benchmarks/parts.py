"""The jobs of each part. Parts that name the same job share one run of it."""

from dataclasses import replace

from .attention import attention, stored_bias
from .broadcast import broadcast_jobs
from .ceilings import ceilings
from .cpu import cpu
from .engines import Build, build_from_stock, export_stock, memory, run_engine
from .jagged_parts import jagged_jobs, ranker_jobs
from .job import Job
from .lanes import lane_jobs
from .models import WORKLOADS, Workload
from .peers import compiled, eager
from .reference import reference
from .server_parts import server_parts
from .serving import serve
from .sparse_parts import sparse_parts
from .stock_tensorrt import stock_tensorrt

_TINY_WORKLOADS = (Workload(1, 8), Workload(4, 24, True), Workload(2, 40))


def _export(model: str, precision: str) -> Job:
    return Job(f"{model} export {precision}", export_stock, (model, precision))


def _build(build: Build) -> Job:
    return Job(f"{build.name} build", build_from_stock, (build,))


def _reference(build: Build) -> Job:
    return Job(f"{build.model} reference", reference, (build.model, build.workloads))


def _timed(build: Build) -> list[Job]:
    return [
        _export(build.model, build.source),
        _build(build),
        _reference(build),
        Job(f"{build.name} run", run_engine, (build,)),
    ]


def _eager(build: Build) -> Job:
    return Job(f"{build.model} eager", eager, (build.model, build.workloads))


def _served(build: Build) -> Job:
    return Job(f"{build.name} serve", serve, (build,))


def _compiled(build: Build) -> list[Job]:
    model = build.model
    return [Job(f"{model} compile {w.name}", compiled, (model, w)) for w in build.workloads]


def _stock_tensorrt(build: Build) -> list[Job]:
    model = build.model
    # TensorRT-RTX is several times slower on the longest rows if it fails to fuse attention.
    kinds = [(build.workloads[-1], kind) for kind in ("dynamo", "broad")]
    kinds += [(w, kind) for kind in ("static", "dynamic") for w in build.workloads]
    plans = [
        Job(f"{model} stock tensorrt {w.name} {kind}", stock_tensorrt, (model, w, kind))
        for w, kind in kinds
    ]
    return [_export(model, "fp16"), *plans]


def jobs_by_part(tiny: bool) -> dict[str, list[Job]]:
    """`tiny` swaps in sizes that show only whether the code runs. The slowest parts come first."""
    if tiny:
        base, mpnet = Build("t5-tiny", _TINY_WORKLOADS), Build("mpnet-tiny", _TINY_WORKLOADS)
        xxl = Build("t5-tiny", _TINY_WORKLOADS, source="bf16", tag="narrow")
        lengths, long_lengths, sides = (40, 80), (300,), (33,)
        batches, ceiling_sizes = [Workload(2, 24)], (64, 4096)
        on_cpu = ("mpnet-tiny", None, _TINY_WORKLOADS[1:], 1)
    else:
        base, mpnet = Build("t5-base", WORKLOADS), Build("mpnet-base", WORKLOADS[:3])
        xxl = Build("t5-xxl", WORKLOADS[:3], source="bf16")
        lengths, long_lengths = (4096, 10240, 20480, 40960), (16384, 32768, 65536)
        sides, ceiling_sizes = (4096, 4095, 4097), (8192, 2**30)
        batches = [Workload(32, 512), Workload(8, 2048), Workload(2, 8192)]
        cpu_workloads = [Workload(16, 128, True), Workload(16, 128)]
        on_cpu = ("mpnet-base", "sentence-transformers/all-mpnet-base-v2", cpu_workloads, 7)
    hardware = Job("ceilings", ceilings, ceiling_sizes)
    on_tensorrt = replace(base, backend="tensorrt")
    long = [replace(base, workloads=[Workload(1, n)], check=False, tag=str(n)) for n in lengths]
    # The check takes most of this size's build, and the timings need not wait for it.
    quick_xxl = replace(xxl, check=False, tag="unchecked")
    return {
        "xxl": [*_timed(quick_xxl), _build(xxl), _eager(xxl), hardware],
        "encoder": [
            *_timed(base),
            _build(replace(base, tag="alone", alone=True)),
            *_compiled(base),
            _eager(base),
            _served(base),
            hardware,
        ],
        "ranker": ranker_jobs(tiny),
        "tensorrt": [
            *_timed(on_tensorrt),
            *_timed(replace(on_tensorrt, precision="fp16")),
            *_stock_tensorrt(base),
            _served(on_tensorrt),
            hardware,
        ],
        "attention": [
            Job("attention", attention, (batches, True)),
            Job("long attention", attention, ([Workload(1, n) for n in long_lengths], False)),
            Job("stored bias", stored_bias, (sides,)),
        ],
        "jagged": [*jagged_jobs(tiny), hardware],
        "broadcast": broadcast_jobs(tiny),
        "lanes": lane_jobs(tiny),
        **sparse_parts(tiny),
        "mpnet": [*_timed(mpnet), _eager(mpnet), hardware],
        "memory": [
            _export(base.model, base.source),
            _reference(base),
            *(Job(f"memory {build.tag}", memory, (build, base.workloads[-1])) for build in long),
        ],
        "cpu": [Job("cpu", cpu, on_cpu)],
        **server_parts(tiny),
    }
