"""The jobs of the parts `server`, `overhead` and `soak`."""

from .job import Job
from .ranker import Ranking
from .server_load import build_served, under_load
from .server_overhead import overhead
from .server_soak import overload, soak
from .server_traffic import Texts, Users

_TINY_RANKER = {"layers": 2, "width": 32, "heads": 2, "head_size": 16, "items": 50, "hidden": 8}


def server_parts(tiny: bool) -> dict[str, list[Job]]:
    kinds = (Texts("t5-base", 512, 2048, 512, 32768), Users(Ranking(256, 2048, 32), 2048))
    if tiny:
        kinds = (Texts("t5-tiny", 32, 64, 64, 512), Users(Ranking(32, 24, 3, _TINY_RANKER), 64))
    turns = (1, 1) if tiny else (3, 2)
    return {
        "server": [
            *(Job(f"served {kind.name} build", build_served, (kind,)) for kind in kinds),
            *(Job(f"served {kind.name}", under_load, (kind, *turns)) for kind in kinds),
        ],
        "overhead": [Job("overhead", overhead, (1, 1) if tiny else (5, 3))],
        "soak": [
            Job("soak", soak, (500, 8) if tiny else (100_000, 64)),
            Job("overload", overload, (1 if tiny else 30,)),
        ],
    }
