import json
import random

import pytest
import torch
from support.decoding import Loop, TinyModel, table_model, token_ids

from serrate.engine_builder import BuildError, EngineError, SamplingParams
from serrate.engine_builder.format.catalog import CATALOG, Catalog, catalog_from_items, read_catalog

VOCAB_SIZE = TinyModel.VOCAB_SIZE


def random_items(count, lengths, first=(), last=()):
    rng, items = random.Random(0), set()
    while len(items) < count:
        items.add((*first, *rng.choices(range(3, 11), k=rng.choice(lengths)), *last))
    return [list(item) for item in sorted(items)]


def beams(width, **more):
    return SamplingParams(use_beam_search=True, n=width, **more)


@pytest.mark.parametrize(
    ("kind", "items", "settings"),
    [
        ("gpt2", random_items(90, [3]), {}),
        ("gpt2", random_items(90, [1, 2, 4], last=[2]), {"renormalize_logits": True}),
        ("bart", random_items(90, [2, 3], first=[0], last=[2]), {"forced_bos_token_id": 0}),
    ],
)
def test_beams_equal_transformers_with_allowed_prefixes(tiny, kind, items, settings):
    model, source, widths = tiny[kind], [5, 12, 7], [1, 3, 7, 20]
    settings = settings | {"eos_token_id": 2}
    requests = [model.request(beams(width), source) for width in widths]

    def allowed(_, sequence):
        new = sequence[len(requests[0][1]) :].tolist()
        n = len(new)
        return [item[n] for item in items if item[:n] == new and len(item) > n] or [2]

    loop = Loop(VOCAB_SIZE, settings, catalog_from_items(items, VOCAB_SIZE))
    for width, search in zip(widths, loop.run(requests), strict=True):
        expected, _ = model.generate(
            source,
            prefix_allowed_tokens_fn=allowed,
            num_beams=width,
            num_return_sequences=width,
            max_new_tokens=max(map(len, items)),
            **settings,
        )
        assert token_ids(search) == expected


@pytest.mark.parametrize(("count", "width"), [(256, 256), (5, 5), (5, 64), (1, 2)])
def test_enough_beams_rank_every_item_as_brute_force_does(count, width):
    items, model = random_items(count, [1, 2, 3, 4], last=[2]), table_model(VOCAB_SIZE)

    def score(item):
        logprobs = model([[1, *item[:n]] for n in range(len(item))]).double().log_softmax(1)
        return logprobs[range(len(item)), item].sum()

    # A catalog replaces these, which would otherwise cut items or ban them.
    settings = {"min_length": 9, "max_length": 2, "no_repeat_ngram_size": 1, "eos_token_id": 2}
    settings |= {"bad_words_ids": [[3]], "forced_bos_token_id": 0, "forced_eos_token_id": 2}
    loop = Loop(VOCAB_SIZE, settings, catalog_from_items(items + items[:2], VOCAB_SIZE))
    (search,) = loop.run([(beams(width, length_penalty=0), [1], model)])
    assert sorted(token_ids(search)) == items
    found = torch.tensor([output.cumulative_logprob for output in search.outputs()])
    torch.testing.assert_close(found, torch.stack([*map(score, token_ids(search))]).float())
    assert (found.diff() <= 0).all()
    assert {output.finish_reason for output in search.outputs()} == {"stop"}


def test_samples_are_items_and_one_that_begins_another_gets_the_end_token():
    catalog = catalog_from_items([[4], [4, 5], [4, 5, 6], [7, 2, 8]], VOCAB_SIZE, [2])
    request = SamplingParams(temperature=50, n=60, seed=0), [1], table_model(VOCAB_SIZE)
    (search,) = Loop(VOCAB_SIZE, {"eos_token_id": 2}, catalog).run([request])
    assert set(map(tuple, token_ids(search))) == {(4, 2), (4, 5, 2), (4, 5, 6), (7, 2, 8)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_saved_and_loaded(tmp_path, encoding):
    items = random_items(50, [2, 5], last=[2])
    (tmp_path / "items.json").write_text(json.dumps(items[::-1]), encoding)
    read_catalog(tmp_path / "items.json", VOCAB_SIZE).save(tmp_path)
    catalog = Catalog.load(tmp_path)

    def spelled(node, prefix):
        children = enumerate(catalog.next_tokens(node).tolist(), catalog.offsets[node])
        return [item for at, token in children for item in spelled(at, [*prefix, token])] or [
            prefix
        ]

    assert spelled(0, []) == items
    assert (catalog.item_count, catalog.longest_item) == (50, 6)
    (tmp_path / CATALOG).write_bytes((tmp_path / CATALOG).read_bytes()[:200])
    with pytest.raises(EngineError, match="build the engine again"):
        Catalog.load(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("[3, 4]\n[5, 6]", "as JSON: Extra data: line 2"),
        ("[]", r"holds \[\]"),
        ('{"a": [3]}', "list of token-id lists"),
        ("[3, 4]", "item 0 of the catalog is 3"),
        ("[[3], []]", r"item 1 of the catalog is \[\]"),
        ('[[3], ["4"]]', "item 1 of the catalog holds '4'"),
        ("[[true]]", "holds True"),
        ("[[3.5]]", "holds 3.5"),
        ("[[-1]]", "holds -1"),
        ("[[3], [4, 24]]", "item 1 .* holds 24 .* 0 to 23"),
        ("[[3, 4], [3]]", r"item 1 of the catalog, \[3\], begins another"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    if text:
        (tmp_path / "items.json").write_text(text)
    with pytest.raises(BuildError, match=message):
        read_catalog(tmp_path / "items.json", VOCAB_SIZE)
