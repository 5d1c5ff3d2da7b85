"""A plain loop that drives decoding with any source of logits."""

import torch

from serrate.engine_builder.batching.resolved_params import DecodingLimits, resolve_params
from serrate.engine_builder.format.generation_defaults import read_generation_defaults
from serrate.engine_builder.runtime.decoding import Report, Sampler, Variant, start_search


class Loop:
    """Requests join a step apart, and each step's rows are in a new order, with a spare row.

    It learns the sequences only from each step's tokens and parents, as a scheduler does, and
    reads a report only after the next step has run.
    """

    def __init__(self, vocab_size, settings=None, catalog=None, device="cpu", detokenizer=None):
        longest = catalog.longest_item if catalog else 0
        self.defaults = read_generation_defaults(settings or {}, vocab_size)
        self.limits = DecodingLimits(vocab_size, 48, 256, 8192, longest)
        self.device, self.detokenizer = torch.device(device), detokenizer
        self.sampler = Sampler(self.defaults, self.limits, 8192, self.device, catalog)

    def run(self, requests):
        """A request is (params, prompt, model), where `model` gives logits for token lists."""
        searches, rows, unread = [], {}, []
        for count in range(1000):
            if count < len(requests):
                params, prompt, _ = requests[count]
                resolved = resolve_params(params, self.defaults, self.limits, prompt)
                searches.append(start_search(resolved, prompt, self.detokenizer))
                slots = range(len(rows), len(rows) + resolved.width)
                rows |= {(count, index): (slot, prompt) for index, slot in enumerate(slots)}
                self.sampler.add([(searches[count], slots)])
            live = [n for n, search in enumerate(searches) if search.running]
            live = live[::-1] if count % 2 else live
            if not live and count >= len(requests):
                return searches
            unread, earlier = self._step(live, requests, searches, rows), unread
            for search, indices, report in earlier:
                search.update(indices, Report(report), 0)
        raise AssertionError("the requests never ended")

    def _step(self, live, requests, searches, rows):
        keys = [(n, index) for n in live for index in searches[n].running]
        slots = [rows[key][0] for key in keys] + [self.sampler.spare_slot]
        sequences = [rows[key][1] for key in keys] + [[]]
        logits = [requests[n][2]([rows[n, i][1] for i in searches[n].running]) for n in live]
        spare = torch.full((1, self.limits.vocab_size), torch.nan)
        logits = torch.cat([*logits, spare.to(logits[0].dtype) if logits else spare])
        inputs = (
            logits,
            torch.tensor(slots),
            torch.tensor([*map(len, sequences)], dtype=torch.int32),
        )
        variant = Variant.covering(self.sampler.variant(searches[n]) for n in live)
        step = self.step([each.to(self.device) for each in inputs], variant)
        tokens, report = step.tokens.tolist(), step.report.cpu().numpy()
        assert all(0 <= token < self.limits.vocab_size for token in tokens)
        parents = range(len(slots)) if step.parents is None else step.parents.tolist()
        for key, slot, parent, token in zip(keys, slots, parents, tokens, strict=False):
            assert keys[parent][0] == key[0]
            rows[key] = slot, [*sequences[parent], token]
        return [
            (searches[n], searches[n].running, report[[key[0] == n for key in keys] + [False]])
            for n in live
        ]

    def step(self, inputs, variant):
        return self.sampler.step(*inputs, variant)


def token_ids(search):
    assert search.error is None
    return [output.token_ids for output in search.outputs()]


def table_model(vocab_size):
    """Logits that depend on the last token and the length, and are the same in any batch."""
    table = 2 * torch.randn(61, vocab_size, generator=torch.Generator().manual_seed(0))
    return lambda sequences: table[[(each[-1] + 7 * len(each)) % 61 for each in sequences]]


class TinyModel:
    """A seeded GPT-2 or BART. It runs in float64, so that a batch's size changes no fp32 logit."""

    VOCAB_SIZE = 24

    def __init__(self, kind):
        import transformers as hf

        torch.manual_seed(0)
        common = {"vocab_size": self.VOCAB_SIZE, "bos_token_id": None, "eos_token_id": None}
        if kind == "gpt2":
            config = hf.GPT2Config(n_embd=16, n_layer=1, n_head=2, initializer_range=0.4, **common)
            model = hf.GPT2LMHeadModel(config)
        else:
            sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
            sizes = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}
            config = hf.BartConfig(
                d_model=16, init_std=0.4, forced_eos_token_id=None, **sizes, **common
            )
            model = hf.BartForConditionalGeneration(config)
        self.model, self._has_encoder = model.double().eval(), kind == "bart"

    def request(self, params, source):
        """BART starts from token 2, which also ends its sequences."""

        @torch.no_grad()
        def logits(sequences):
            inputs = {"input_ids": torch.tensor(sequences)}
            if self._has_encoder:
                sources = torch.tensor([source] * len(sequences))
                inputs = {"input_ids": sources, "decoder_input_ids": inputs["input_ids"]}
            return self.model(**inputs, use_cache=False).logits[:, -1].float()

        return params, [2] if self._has_encoder else source, logits

    def generate(self, source, **settings):
        """transformers' new tokens for each sequence, and its scores if it used beams."""
        ids = torch.tensor([source])
        found = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            pad_token_id=1,
            return_dict_in_generate=True,
            output_scores=True,
            **settings,
        )
        new = found.sequences[:, 1 if self._has_encoder else len(source) :].tolist()
        if settings.get("num_beams", 1) == 1:
            return new, None
        lengths = (found.beam_indices >= 0).sum(1).tolist()
        return [each[:n] for each, n in zip(new, lengths, strict=True)], found.sequences_scores
