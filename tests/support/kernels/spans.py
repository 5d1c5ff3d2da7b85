"""Calls of the runtime's kernels, in a module that a worker process can import."""

import torch


def spans_on(device, cases):
    """Offsets with two spare sequences, and places followed by one element that is not theirs."""
    from serrate.engine_builder.runtime.runners.spans_kernel import launch_spans

    results = []
    for keep, from_start, room in cases:
        places = torch.full((room + 1,), -1, device=device)
        offsets = torch.full((len(keep) + 3,), -1, dtype=torch.int32, device=device)
        ends = torch.empty(2 * len(keep), dtype=torch.int32, device=device)
        launch_spans(places[:room], offsets, ends, torch.from_numpy(keep).to(device), from_start)
        results.append((offsets.cpu(), places.cpu()))
    return results
