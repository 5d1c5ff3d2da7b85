"""The jobs of each part. Parts that name the same job share one run of it."""

from collections.abc import Sequence
from dataclasses import replace

from .generation.jobs import generation_parts
from .harness.ceilings import ceilings
from .harness.job import Job
from .models.cpu import cpu
from .models.dlrm import Clicks, dlrm_build, dlrm_compiled, dlrm_engine, dlrm_reference
from .models.encoders import WORKLOADS, Workload
from .models.engines import Build, build_from_stock, export_stock, memory, run_engine
from .models.media import media_jobs
from .models.packed_baseline import packed_baseline
from .models.peers import compiled, eager
from .models.pruned import build_pruned, export_pruned, run_pruned
from .models.quantized import quantized_parts
from .models.ranker import Ranking, ranker_build, ranker_compiled, ranker_engine, ranker_reference
from .models.reference import reference
from .models.stock_tensorrt import stock_tensorrt
from .ops.attention import FORMS, attention, stored_bias, variants
from .ops.broadcast import broadcast_jobs
from .ops.jagged import Bags, Joined, bags, moves
from .ops.jagged_matmuls import Histories, Matmuls, bmm, bmm_backward, hstu
from .ops.lanes import lane_jobs
from .ops.recommenders import recommender_jobs
from .ops.sparse import ALGORITHMS, matmuls, tiles
from .server.load import build_served, under_load
from .server.overhead import overhead
from .server.sentences import Sentences
from .server.single_requests import serve
from .server.soak import overload, soak
from .server.traffic import Texts, Users

TINY_WORKLOADS = (Workload(1, 8), Workload(4, 24, True), Workload(2, 40))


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


def _served(build: Build, *after: Build) -> Job:
    return Job(f"{build.name} serve", serve, (build, [f"{each.name} run" for each in after]))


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
        base, mpnet = Build("t5-tiny", TINY_WORKLOADS), Build("mpnet-tiny", TINY_WORKLOADS)
        xxl = Build("t5-tiny", TINY_WORKLOADS, source="bf16", tag="narrow")
        lengths, long_lengths, sides = (40, 80), (300,), (33,)
        batches, ceiling_sizes = [Workload(2, 24)], (64, 4096)
        on_cpu = {"cpu": ("mpnet-tiny", None, TINY_WORKLOADS[1:], 1)}
    else:
        base, mpnet = Build("t5-base", WORKLOADS), Build("mpnet-base", WORKLOADS[:3])
        xxl = Build("t5-xxl", WORKLOADS[:3], source="bf16")
        lengths, long_lengths = (4096, 10240, 20480, 40960), (16384, 32768, 65536)
        sides, ceiling_sizes = (4096, 4095, 4097), (8192, 2**30)
        batches = [Workload(32, 512), Workload(8, 2048), Workload(2, 8192)]
        cpu_workloads = [Workload(1, 12), Workload(16, 128, True), Workload(16, 128)]
        on_cpu = {
            "cpu minilm": ("minilm", "sentence-transformers/all-MiniLM-L6-v2", cpu_workloads, 15),
            "cpu": ("mpnet-base", "sentence-transformers/all-mpnet-base-v2", cpu_workloads, 7),
        }
    varied = [Workload(2, 70, True)] if tiny else [*WORKLOADS[1:3], Workload(2, 8192)]
    hardware = Job("ceilings", ceilings, ceiling_sizes)
    on_tensorrt = replace(base, backend="tensorrt")
    in_fp16 = replace(on_tensorrt, precision="fp16")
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
        **embedder_parts(tiny),
        **quantized_parts(tiny),
        "media": media_jobs(tiny),
        "ranker": ranker_jobs(tiny),
        "dlrm": dlrm_jobs(tiny),
        "tensorrt": [
            *_timed(on_tensorrt),
            *_timed(in_fp16),
            # The README compares this backend with the stock file, so both are timed in one run.
            *_timed(replace(base, check=False, tag="beside")),
            *_stock_tensorrt(base),
            _served(on_tensorrt, on_tensorrt, in_fp16),
            hardware,
        ],
        "attention": [
            Job("attention", attention, (batches, True)),
            Job("long attention", attention, ([Workload(1, n) for n in long_lengths], False)),
            Job("stored bias", stored_bias, (sides,)),
        ],
        "variants": [Job(form.name, variants, (form, varied)) for form in FORMS],
        "jagged": [*jagged_jobs(tiny), hardware],
        "recommenders": recommender_jobs(tiny),
        "broadcast": broadcast_jobs(tiny),
        "lanes": lane_jobs(tiny),
        **sparse_parts(tiny),
        "mpnet": [*_timed(mpnet), _eager(mpnet), hardware],
        "memory": [
            _export(base.model, base.source),
            _reference(base),
            *(Job(f"memory {build.tag}", memory, (build, base.workloads[-1])) for build in long),
        ],
        "cpu": [Job(name, cpu, arguments) for name, arguments in on_cpu.items()],
        **server_parts(tiny),
        **generation_parts(tiny, hardware),
    }


def embedder_parts(tiny: bool) -> dict[str, list[Job]]:
    workloads = (*WORKLOADS[:3], Workload(2, 8192))
    if tiny:
        workloads = (TINY_WORKLOADS[0], Workload(2, 80), TINY_WORKLOADS[1])

    def build(name: str, own: Sequence[Workload]) -> Build:
        # Every timed output is compared with Hugging Face's, so the build skips its own check.
        return Build(f"{name.partition('-')[0]}-tiny" if tiny else name, own, check=False)

    def beside_baseline(build: Build) -> list[Job]:
        name, own = build.model, build.workloads
        peers = [Job(f"{name} packed {w.name}", packed_baseline, (name, w)) for w in own]
        return [*_timed(build), *peers]

    deberta = build("deberta-base", workloads[2:3])
    return {
        "embedders": [
            *beside_baseline(build("qwen3-0.6b", workloads)),
            *beside_baseline(build("modernbert-base", workloads)),
            *_timed(deberta),
            *_compiled(deberta),
        ],
        "bert": beside_baseline(build("bert-base", workloads[:3])),
    }


JOINED = (
    Joined(512, 1024, 128, 256),
    Joined(1024, 2048, 256, 64, skewed=True),
    Joined(1024, 2048, 256, 512, skewed=True),
)
MATMULS = (
    Matmuls(512, 1024, 256, 256),
    Matmuls(1024, 2048, 256, 512, skewed=True),
    Matmuls(128, 4096, 512, 512),
)
HISTORIES = (Histories(64, 2048), Histories(256, 2048, skewed=True))
BAGS = tuple(
    [
        Bags(batch, longest, width, skewed, dtype)
        for batch, longest, skewed in ((1024, 2048, True), (16384, 40, False), (100_000, 4, False))
    ]
    for width in (64, 512)
    for dtype in ("bfloat16", "float32")
)
RANKING = Ranking(64, 2048, 32)
_TINY_RANKER = {"layers": 2, "width": 32, "heads": 2, "head_size": 16, "items": 50, "hidden": 8}
TINY_RANKING = Ranking(5, 24, 3, _TINY_RANKER)


def jagged_jobs(tiny: bool) -> list[Job]:
    joined, matmuls, histories, bag_groups = JOINED, MATMULS, HISTORIES, BAGS
    if tiny:
        joined, matmuls = [Joined(4, 16, 8, 8, True)], [Matmuls(4, 16, 8, 16)]
        histories, bag_groups = [Histories(3, 50)], [[Bags(4, 16, 8, entries=50)]]
    return [
        Job("hstu_mha", hstu, (histories,)),
        *(Job(f"bmm {work.name}", bmm, (work,)) for work in matmuls),
        *(Job(f"moves {work.name}", moves, (work,)) for work in joined),
        *(Job(f"bmm backward {work.name}", bmm_backward, (work,)) for work in matmuls),
        *(Job(f"bags {group[0].width} {group[0].dtype}", bags, (group,)) for group in bag_groups),
    ]


def ranker_jobs(tiny: bool) -> list[Job]:
    work = (TINY_RANKING if tiny else RANKING,)
    return [
        Job("ranker build", ranker_build, work),
        Job("ranker compile", ranker_compiled, work),
        Job("ranker reference", ranker_reference, work),
        Job("ranker run", ranker_engine, work),
    ]


def dlrm_jobs(tiny: bool) -> list[Job]:
    work = (Clicks(6, 2, 50, 8, 4) if tiny else Clicks(4096, 26, 100_000, 128, 20),)
    return [
        Job("dlrm build", dlrm_build, work),
        Job("dlrm compile", dlrm_compiled, work),
        Job("dlrm reference", dlrm_reference, work),
        Job("dlrm run", dlrm_engine, work),
    ]


def server_parts(tiny: bool) -> dict[str, list[Job]]:
    kinds = (Texts("t5-base", 512, 2048, 512, 32768), Users(Ranking(256, 2048, 32), 2048))
    kinds += (Sentences("minilm", None, 4096), Sentences("bert", "bert-base", 4096))
    if tiny:
        kinds = (Texts("t5-tiny", 32, 64, 64, 512), Users(Ranking(32, 24, 3, _TINY_RANKER), 64))
    turns = (1, 1) if tiny else (3, 2)
    return {
        "server": [
            *(Job(f"served {kind.name} build", build_served, (kind,)) for kind in kinds),
            *(Job(f"served {kind.name}", under_load, (kind, *turns)) for kind in kinds),
            Job("served soak", soak, (500, 8, 2) if tiny else (100_000, 64, 4)),
        ],
        "overhead": [Job("overhead", overhead, (1, 1) if tiny else (5, 3))],
        "soak": [
            Job("soak", soak, (500, 8, 2) if tiny else (100_000, 64, 3)),
            Job("overload", overload, (1 if tiny else 30,)),
        ],
    }


_SPARSE_SHAPES = (
    (16, 8192, 8192),
    (512, 4096, 4096),
    (4096, 3072, 768),
    (4096, 10240, 4096),
    (16384, 4096, 10240),
)
_PRUNED_WORKLOADS = (
    Workload(1, 16),
    Workload(1, 128),
    Workload(2, 512),
    Workload(8, 512),
    Workload(32, 512),
)


def sparse_parts(tiny: bool) -> dict[str, list[Job]]:
    side, shapes = (64, [(4, 16, 32)]) if tiny else (8192, _SPARSE_SHAPES)
    name, workloads = ("t5-tiny", [Workload(2, 8)]) if tiny else ("t5-xxl-2", _PRUNED_WORKLOADS)
    return {
        "pruned": [
            Job(f"{name} pruned export", export_pruned, (name, workloads)),
            *(
                Job(f"{name} build with sparsity {choice}", build_pruned, (name, workloads, choice))
                for choice in ("auto", "off")
            ),
            Job(f"{name} pruned run", run_pruned, (name, workloads)),
        ],
        "sparsity": [
            *(Job(f"tile {algorithm}", tiles, (side, algorithm)) for algorithm in ALGORITHMS),
            *(Job(f"2:4 matmul {shape}", matmuls, shape) for shape in shapes),
        ],
    }
