"""Logits in, tokens out. A `Sampler` chooses on the device, and a `Search` follows on the host.

search = start_search(resolve_params(...), prompt, detokenizer)
sampler.add([(search, slots)])
while search.running:
    step = sampler.step(logits, slots, lengths, sampler.variant(search))
    search.update(indices, Report(step.report.cpu().numpy()), first_row)
search.outputs()
"""

from .report import Report
from .rows import PLAIN, Variant
from .sampler import Sampler, Step
from .search import Search, start_search

__all__ = ["PLAIN", "Report", "Sampler", "Search", "Step", "Variant", "start_search"]
