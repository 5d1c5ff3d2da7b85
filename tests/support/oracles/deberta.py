"""DeBERTa's attention by Hugging Face's own layer, with its projections taken out."""

from itertools import pairwise

import torch


def deberta_scale(d, terms):
    """The layer fixes the scale, and takes its root in fp32."""
    return 1 / torch.tensor(d * (1.0 + terms)).sqrt().item()


@torch.no_grad()
def deberta_by_sequence(
    q, k, v, offsets, key_table, query_table, scale, position_buckets, max_distance, key_mask=None
):
    from transformers.models.deberta_v2 import modeling_deberta_v2 as deberta

    tables = {"c2p": key_table, "p2c": query_table}
    tables = {name: table.flatten(1)[None] for name, table in tables.items() if table is not None}
    assert scale == deberta_scale(q.shape[2], len(tables))
    config = deberta.DebertaV2Config(
        hidden_size=q.shape[1] * q.shape[2],
        num_attention_heads=q.shape[1],
        relative_attention=True,
        pos_att_type=list(tables),
        position_buckets=position_buckets,
        max_relative_positions=max_distance,
    )
    layer, out = deberta.DisentangledSelfAttention(config).eval(), torch.zeros_like(v)
    for start, end in pairwise(offsets.tolist()):
        kept = torch.ones(end - start) if key_mask is None else key_mask[start:end]
        if not kept.any():
            continue
        rows = [x[start:end].flatten(1)[None] for x in (q, k, v)]
        given = dict(zip(("query_proj", "key_proj", "value_proj"), rows, strict=True))
        given |= {"pos_key_proj": tables.get("c2p"), "pos_query_proj": tables.get("p2c")}
        vars(layer).update({name: lambda _, x=x: x for name, x in given.items()})
        result, _ = layer(rows[0], kept, rel_embeddings=torch.zeros(1, 1))
        out[start:end] = result.view(end - start, *v.shape[1:])
    return out
