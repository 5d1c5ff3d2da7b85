"""Times an engine's whole run, and then each of its steps alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median

import torch

from ..backends.program import Program, Step
from ..batching.draw import Inputs, draw_inputs
from ..batching.validate import InputRules
from ..check.answers import read_samples
from ..check.sizes import usual_sizes
from ..check.speed import WARM_UPS, on_device, timed
from ..errors import InputError, SerrateError
from ..format import folder
from ..format.cases import read_cases
from ..format.dims import shape_at
from ..graph.files import read_graph
from ..options import sizes_from_shapes
from ..runtime.assemble import device_name, runner_from_graph
from ..runtime.engine import Engine
from ..runtime.verify import describe_sizes


def timing_inputs(engine: Engine, shapes: str | None, samples: str | None) -> Inputs:
    config = engine.config
    if config.generation is not None:
        raise InputError("--bench times one forward pass, and this engine generates; leave it out")
    if samples is not None:
        return read_samples(samples, config)
    rules = InputRules(config)
    sizes = usual_sizes(config) | sizes_from_shapes(rules.layout.shapes, shapes, "--shapes")
    # Tensors with no memory, so that a size past the limits is refused before it is drawn.
    dims = {n: shape_at(shape, sizes) for n, shape in rules.layout.shapes.items()}
    rules.sizes({name: torch.empty(()).expand(shape) for name, shape in dims.items()})
    inputs = draw_inputs(config, sizes, padded=False)
    try:
        engine.run(inputs)
    except SerrateError as error:
        if shapes is not None or config.check.status == "off":
            raise InputError(f"drawn inputs fail ({error}); give --samples FILE.npz") from error
        return read_cases(config, engine.path / folder.CASES)[0].inputs
    return inputs


def timing_lines(engine: Engine, inputs: Inputs, runs: int) -> Iterator[str]:
    tensors = on_device(inputs, engine.device)
    whole: list[float] = []
    run = timed(engine.run, engine.device, whole)
    stepped, steps = _with_timed_steps(engine)
    for function in (run, stepped.run):
        for _ in range(WARM_UPS + runs):
            function(tensors)
    medians = [(label, median(times[WARM_UPS:])) for label, times in steps]
    total, whole = sum(each for _, each in medians), whole[WARM_UPS:]
    yield (
        f"microseconds on {device_name(engine.device)} at "
        f"{describe_sizes(engine.validate(inputs))}, median of {runs}:"
    )
    for label, each in medians:
        yield f"{each:13,.1f} {each / total:6.1%}  {label}"
    yield f"{total:13,.1f} {'':6}  all {len(medians)} steps, each waited for"
    yield f"{median(whole):13,.1f} {'':6}  the whole run ({min(whole):,.1f} to {max(whole):,.1f})"


def _with_timed_steps(engine: Engine) -> tuple[Engine, Sequence[tuple[str, list[float]]]]:
    """A second engine on the same steps and weights, with no CUDA graph to hide them."""
    steps: list[tuple[str, list[float]]] = []
    graph, config, device = read_graph(engine.path / folder.GRAPH), engine.config, engine.device

    def with_timer(step: Step) -> Step:
        steps.append((step.summary or step.label, times := []))
        run = timed(step.run, engine.device, times)
        return replace(step, run=run, uncapturable="is being timed", fork=None, run_arrays=None)

    programs = iter(engine.programs)

    def load(*_: object) -> Program:
        program = next(programs)
        return Program([*map(with_timer, program.steps)], program.inputs, program.outputs)

    runner = runner_from_graph(graph, config, device, load)
    return Engine(engine.path, config, device, runner, set()), steps
