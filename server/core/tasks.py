"""What a model that takes text is served for."""

from ...engine_builder.format.config import EngineConfig
from ...engine_builder.format.tasks import TASKS, Task

GENERATE = "generate"
SERVED_TASKS = TASKS | {GENERATE: Task("logits", True, "/v1/completions", "a generative model")}


def task_of(config: EngineConfig) -> str | None:
    """None for a model that takes only tensors."""
    if config.generation is not None:
        return GENERATE
    return None if config.text is None else config.text.task
