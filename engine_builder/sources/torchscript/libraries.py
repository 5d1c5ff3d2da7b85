"""Provides the other libraries' ops that a saved module calls, without which it does not load."""

import zipfile
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from ....plugins.attention.hstu_mha import HSTU_MHA
from ....plugins.compat import parse_schema
from ...errors import BuildError, first_line

# Meta's arguments. Its releases differ in how many of those with defaults they have.
_HSTU_MHA = (
    "hstu_mha(SymInt max_seq_len, float alpha, Tensor q, Tensor k, Tensor v, Tensor? seq_offsets, "
    "bool causal, Tensor? num_targets, Tensor? attn_scale, int max_attn_len, "
    "int min_full_attn_seq_len, int contextual_seq_len, Tensor? q_descale, Tensor? k_descale, "
    "Tensor? v_descale, bool sort_by_length, bool deterministic, int sm_margin=0, "
    "int max_q_len=0, Tensor? seq_offsets_q=None, int num_softmax_heads=0, bool training=True, "
    "Tensor? max_seq_len_tensor=None, Tensor? contextual_seq_len_tensor=None, "
    "Tensor? max_attn_len_tensor=None, Tensor? min_full_attn_seq_len_tensor=None, "
    "int num_groups=1) -> Tensor"
)


def provide_ops(path: Path, archive: zipfile.ZipFile) -> None:
    code = b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".py"))
    if b"ops.hstu.hstu_mha(" in code and not hasattr(torch.ops.hstu, "hstu_mha"):
        define_hstu_mha()
    if b"ops.fbgemm." in code:
        try:
            import_module("fbgemm_gpu")
        except (ImportError, OSError) as error:
            raise BuildError(
                f"{str(path)!r} calls FBGEMM, which cannot be imported ({first_line(error)}); "
                "install the fbgemm-gpu-cpu that goes with this torch. The engine needs none"
            ) from None


@cache
def define_hstu_mha() -> torch.library.Library:
    """Meta's library runs only on a GPU. The export refuses any argument that this leaves out."""
    library = torch.library.Library("hstu", "FRAGMENT")
    library.define(_HSTU_MHA)
    names = [argument.name for argument in parse_schema(_HSTU_MHA).arguments]

    def attend(*values: Any) -> torch.Tensor:
        given = dict(zip(names, values, strict=False))
        return HSTU_MHA.run([given.get(name) for name in HSTU_MHA.positions])[0]

    library.impl("hstu_mha", attend, "CPU")
    library.impl("hstu_mha", lambda *values: torch.empty_like(values[4]), "Meta")
    return library
