"""How a server is set up. `cli.py` describes each setting and has its default."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    device: str | None
    max_body_size: int
    max_queue_size: int
    timeout: float
    api_key: str | None = field(repr=False)
    allow_token_arrays: bool = False
    no_merging: bool = False
    auto_truncate: bool = False
    default_prompt_name: str | None = None
    sigmoid_scores: bool = False
    kv_cache_size: int | None = None
    threads: int | None = None
    log_level: str = "warning"
    access_log: bool = False
    otlp_endpoint: str | None = None
