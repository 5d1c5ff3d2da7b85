"""The jobs of generation's parts."""

from ..harness.job import Job
from .agreement import PRETRAINED, agreement
from .calls import compiled, constrained_beams, serrate
from .cpu import generate_on_cpu
from .seeded import MODELS, Work
from .soak import streaming_soak
from .streaming import streaming


def generation_parts(tiny: bool, ceilings: Job) -> dict[str, list[Job]]:
    works, t5 = [Work(name, tiny) for name in MODELS], Work("flan-t5-base", tiny)
    peers = [(work, batch) for work in works for batch in work.batches]
    beams = (4, 4, 100) if tiny else (256, 256, 10**6)
    soak = (200, 16, 2) if tiny else (20_000, 64, 2)
    pretrained = PRETRAINED[-1:] if tiny else PRETRAINED
    return {
        "generate": [
            *(Job(f"{work.name} generate", serrate, (work,)) for work in works),
            *(Job(f"{w.name} compile generate {n}", compiled, (w, n)) for w, n in peers),
            ceilings,
        ],
        "beams": [Job("constrained beams", constrained_beams, (t5, *beams))],
        "streaming": [Job("streaming", streaming, (t5, 8 if tiny else 256))],
        "generate-cpu": [Job("generate on the cpu", generate_on_cpu, (1 if tiny else 7,))],
        "streaming-soak": [Job("streaming soak", streaming_soak, soak)],
        "agreement": [Job(f"{name} tokens", agreement, (name,)) for name in pretrained],
    }
