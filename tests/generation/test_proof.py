"""A decoder that a cache would change is refused, with the node named."""

import pytest
import torch
from support.models.text import export
from torch import nn

from serrate.engine_builder import BuildError, SamplingParams, build_engine, load_engine

WIDTH, TOKENS = 16, 32


class Toy(nn.Module):
    """One layer. `trait` is the one thing that it does otherwise."""

    def __init__(self, trait):
        super().__init__()
        self.trait, self.tokens, self.places = (
            trait,
            *(nn.Embedding(n, WIDTH) for n in (TOKENS, 48)),
        )
        self.qkv, self.cross = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.head = nn.Linear(WIDTH, TOKENS)

    def attend(self, q, k, v, terms):
        q, k, v = (x.reshape(x.shape[0], -1, 2, WIDTH // 2).transpose(1, 2) for x in (q, k, v))
        return ((q @ k.transpose(2, 3) + terms).softmax(-1) @ v).transpose(1, 2).flatten(2)

    def forward(self, input_ids, decoder_input_ids=None):
        ids, trait = input_ids if decoder_input_ids is None else decoder_input_ids, self.trait
        places = torch.arange(length := ids.shape[1])
        ahead = places[None, :] - places[:, None]
        terms = torch.where(ahead > int(trait == "peeks"), -1e30, 0.0)
        if trait == "counts from the end":
            places = length - 1 - places
        elif trait == "counts real tokens":
            places = (ids != 0).long().cumsum(1) - 1
        elif trait == "counts a mask":
            places = torch.ones_like(ids).cumsum(1) - 1
        x = self.tokens(ids) + self.places(places)
        if trait == "rescales long rotations":
            x = x * torch.cos(places / places.max().clamp(min=40))[:, None]
        elif trait == "alibi":
            terms = terms + ahead * torch.tensor([0.5, 0.125])[:, None, None]
        x = x + self.attend(*self.qkv(x).chunk(3, -1), terms)
        if trait == "subtracts the mean":
            x = x - x.mean(1, keepdim=True)
        if decoder_input_ids is not None:
            source, far = self.tokens(input_ids), 40 if trait == "hides far sources" else 5000
            if trait == "lets the source read the output":
                source = source + self.attend(source, x, x, 0)
            terms = torch.where(torch.arange(input_ids.shape[1]) > far, -1e30, 0.0)
            x = x + self.attend(x, *self.cross(source).chunk(2, -1), terms)
            x = x + source[:, :1] if trait == "adds a source token" else x
        return self.head(x[:, -1:] if trait == "gives the last logits" else x)


def build(trait, tmp_path):
    torch.manual_seed(0)
    model, ids = Toy(trait), torch.arange(1, 19).reshape(2, 9)
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids[:, :5]} if "source" in trait else {})
    file = export(model, tmp_path / "toy.onnx", inputs=inputs, output_names=["logits"])
    return model, build_engine(file, task="generate", max_seq_len=48, no_check=True)


@pytest.mark.parametrize("trait", ["counts a mask", "alibi", "reads its source"])
def test_an_unseen_architecture_generates(trait, tmp_path):
    model, path = build(trait, tmp_path)
    prompt, start = [3, 9, 4], [7] if "source" in trait else None
    with load_engine(path) as engine:
        params = SamplingParams(max_tokens=44, temperature=1.0, seed=0, logprobs=0)
        (output,) = engine.generate(prompt, params, decoder_prompts=start)[0].outputs
    inputs = [prompt, start + output.token_ids] if start else [prompt + output.token_ids]
    logprobs = model(*(torch.tensor([ids]) for ids in inputs))[0, -45:-1].log_softmax(1)
    found = [each[token] for each, token in zip(output.logprobs, output.token_ids, strict=True)]
    assert found == pytest.approx(logprobs[range(44), output.token_ids].tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("trait", "reason"),
    [
        ("peeks", "the attention at '/Softmax' lets a token see later ones"),
        ("counts from the end", "may change as the sequence grows: Sub '/Sub"),
        ("rescales long rotations", "may change as the sequence grows: ReduceMax '/ReduceMax'"),
        ("counts real tokens", "Sub '/Sub.*' is neither token-wise nor attention"),
        ("subtracts the mean", "ReduceMean '/ReduceMean' is neither token-wise nor attention"),
        ("hides far sources", "'/Softmax_1' cannot be fused: .* and a bias or mask"),
        ("adds a source token", "Slice '/Slice.*' is neither token-wise nor attention"),
        ("lets the source read the output", "'/Softmax_1' is of the encoder, but its keys are not"),
        ("gives the last logits", "not the logits of each position"),
    ],
)
def test_a_near_miss_is_refused_without_the_check(trait, reason, tmp_path):
    with pytest.raises(BuildError, match=f"cannot generate from a cache, because .*{reason}"):
        build(trait, tmp_path)
