"""Attention that is written with Einsum."""

import numpy as np
import pytest
import torch
from support.graphs.pass_checks import checked_notes, engine_of
from support.graphs.small import write_model
from support.models.toy_encoder import HEADS, WIDTH, Toy, hide_padding


class Summed(Toy):
    def encode(self, hidden, mask):
        for projection in self.projections:
            parts = projection(hidden).split(WIDTH, -1)
            q, k, v = (part.reshape(*hidden.shape[:2], HEADS, -1) for part in parts)
            scores = hide_padding(self, torch.einsum("bshd,bthd->bhts", k * 0.3, q), mask)
            mixed = torch.einsum("bhts,bshd->bthd", scores.softmax(-1), v)
            hidden = hidden + self.mix(mixed.flatten(2))
        return hidden


def test_it_fuses_and_packs(tmp_path):
    notes = checked_notes(Summed(), tmp_path, lengths=[23])
    assert "fused 2 of 2 (no bias, key mask)" in notes and "padding: removed" in notes


@pytest.mark.parametrize(
    "equation",
    ["bhjd,bhij->hdbi", "dibh,hjdb->jhib", "bhid,bhjd->bhid", "bhii,bhij->bhij", "bhid,bhid->bhid"],
)
def test_any_equation_keeps_its_values(equation, tmp_path):
    """Every axis has one size, so each of these looks like attention."""
    text = f"""g (float[3, 3, 3, 3] a, float[3, 3, 3, 3] b) => (float[3, 3, 3, 3] y)
        {{ y = Einsum<equation = "{equation}">(a, b) }}"""
    a, b = np.random.default_rng(0).standard_normal((2, 3, 3, 3, 3), np.float32)
    with engine_of(write_model(tmp_path, text), tmp_path, "onnxruntime") as engine:
        found = engine.run({"a": a, "b": b})["y"]
    np.testing.assert_allclose(found, np.einsum(equation, a, b), atol=1e-5)
