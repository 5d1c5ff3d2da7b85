"""A loaded engine."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch

from ..backends.program import Program
from ..batching.outputs import RequestOutput
from ..batching.prompts import Prompt
from ..batching.sampling_params import SamplingParams
from ..batching.validate import InputRules
from ..errors import EngineError, InputError, SerrateError, first_line
from ..exact_arithmetic import exact_arithmetic, needs_exact_arithmetic
from ..format.config import EngineConfig
from ..format.dims import Sizes
from ..graph.conversions import array_from_tensor
from .generation.generator import Generator
from .runners.base import Runner, Values
from .transfers import InputTensors, Spare, deliver, to_device
from .value_checks import ValueChecks

_CPU = torch.device("cpu")


class Engine:
    """Made by `load_engine`. Threads may share one; their runs take turns."""

    def __init__(
        self,
        path: Path,
        config: EngineConfig,
        device: torch.device,
        runner: Runner,
        constant_outputs: set[str],
    ) -> None:
        self.path, self.config, self.device = path, config, device
        self._runner: Runner | None = runner
        self._constant_outputs = constant_outputs
        self._tensors, self._rules = InputTensors(config.inputs), InputRules(config)
        self._spare: Spare = {}
        self._last_sizes: tuple[list[torch.Size], Sizes] | None = None
        self._lock = threading.Lock()
        self._finished = torch.Event(device) if device.type == "cuda" else None

    def run(
        self, inputs: Mapping[str, Any], *, launched: Callable[[], None] | None = None
    ) -> dict[str, Any]:
        """One forward pass. NumPy arrays give arrays; tensors give tensors on their device.

        Raises `InputError` for invalid inputs, and the engine stays usable. `launched` is called,
        once or twice, when the device has been given the work and before the wait for its results.
        """
        tensors = self._tensors(inputs)
        sizes = self._sizes(tensors)
        checks = ValueChecks(self._rules.checks, sizes, self._spare, launched)
        checks.start(tensors, lasting=True)
        with self._lock:
            elsewhere = self._finished and torch.cuda.current_device() != self.device.index
            # A short run is bound by the host, so it enters no context that it can do without.
            if elsewhere or needs_exact_arithmetic():
                with torch.cuda.device(self.device.index if elsewhere else -1), exact_arithmetic():
                    outputs = self._forward(tensors, sizes, checks)
            else:
                outputs = self._forward(tensors, sizes, checks)
        checks.finish()
        given = [value.device for value in inputs.values() if isinstance(value, torch.Tensor)]
        results = deliver(outputs, given[0] if given else _CPU)
        return {
            info.name: result if given else array_from_tensor(result)
            for info, result in zip(self.config.outputs, results, strict=True)
        }

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        decoder_prompts: Prompt | Sequence[Prompt | None] | None = None,
    ) -> list[RequestOutput]:
        """A result for each prompt, which is a text or a list of token ids.

        The other arguments hold for all the prompts, or are lists with an entry for each. Raises
        `InputError` for an invalid one before any runs.
        """
        return self.generator.generate(prompts, params, decoder_prompts)

    def stream(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        decoder_prompt: Prompt | None = None,
    ) -> Iterator[RequestOutput]:
        """What each step adds to one prompt's outputs. To cancel, close or drop the iterator."""
        return self.generator.stream(self.generator.prepare(prompt, params, decoder_prompt))

    @property
    def generator(self) -> Generator:
        """For a server: it queues requests without waiting, and calls back with their tokens."""
        if not isinstance(runner := self._open_runner(), Generator):
            raise InputError(
                f"the engine {str(self.path)!r} does not generate; call run, or build the model "
                "with --task generate"
            )
        return runner

    def validate(self, inputs: Mapping[str, Any]) -> dict[str, int]:
        """Check the inputs without running, and return the size of each dynamic dimension.

        The count of tokens without padding, and indices that the model computes, wait for `run`.
        """
        tensors = self._tensors(inputs)
        sizes = self._rules.sizes(tensors)
        checks = ValueChecks(self._rules.checks, sizes, self._spare)
        checks.start(tensors)
        checks.finish()
        return sizes

    @property
    def graph_count(self) -> int:
        """How many CUDA graphs the engine holds."""
        return sum(map(len, self._runner.graph_caches)) if self._runner else 0

    @property
    def programs(self) -> list[Program]:
        """What it runs, in order: one program, or those before, on and after packed tokens."""
        return list(self._runner.programs.values()) if self._runner else []

    def slow_steps(self) -> list[str]:
        """The steps that a CUDA graph cannot hold, each with the reason."""
        steps = [step for program in self.programs for step in program.steps]
        return [f"{step.label} {step.uncapturable}" for step in steps if step.uncapturable]

    def close(self) -> None:
        """Wait for the current run, or for all requests to generate, then free the memory."""
        if isinstance(runner := self._runner, Generator):
            runner.close()
        with self._lock:
            if self._finished is not None:
                self._finished.synchronize()
            self._runner = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _sizes(self, tensors: Values) -> Sizes:
        shapes, last = [tensor.shape for tensor in tensors.values()], self._last_sizes
        if last is None or last[0] != shapes:
            last = self._last_sizes = shapes, self._rules.sizes(tensors)
        return last[1]

    def _open_runner(self) -> Runner:
        if self._runner is None:
            raise EngineError(f"the engine {str(self.path)!r} is closed; load it again")
        return self._runner

    def _forward(self, tensors: Values, sizes: Sizes, checks: ValueChecks) -> list[torch.Tensor]:
        runner = self._open_runner()
        if self._finished is not None:
            # The last run may be on another stream, and it uses the same buffers.
            self._finished.wait()
        try:
            moved = {name: to_device(tensor, self.device) for name, tensor in tensors.items()}
            values = runner(moved, sizes, checks)
            checks.start(values)
            return self._own_outputs(values, moved)
        except SerrateError:
            # An invalid value is the likelier cause, and the clearer message.
            checks.finish()
            raise
        except ValueError as error:
            raise InputError(f"the model refuses these inputs: {first_line(error)}") from error
        except (RuntimeError, IndexError) as error:
            raise EngineError(f"the run failed: {first_line(error)}") from error
        finally:
            if self._finished is not None:
                self._finished.record()

    def _own_outputs(self, values: Values, inputs: Values) -> list[torch.Tensor]:
        """The outputs, sharing memory with no input, no weight and none of the others."""
        taken = {tensor.untyped_storage().data_ptr() for tensor in inputs.values()}
        outputs = []
        for info in self.config.outputs:
            output = values[info.name].contiguous()
            memory = output.untyped_storage().data_ptr()
            shared = memory in taken or info.name in self._constant_outputs
            outputs.append(output.clone() if shared else output)
            taken.add(memory)
        return outputs
