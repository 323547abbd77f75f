"""A graph knows that an attention mask is all ones, and every mask keeps its meaning."""

import pytest
import torch
import transformers

from amp_fx.library import masks
from tests.recipes.models import llama, prompt, text
from tests.support import BF16, assert_rounded
from tests.support.slices import long


def opt():
    """It derives its positions from the mask."""
    sizes = {"hidden_size": 32, "ffn_dim": 48, "word_embed_proj_dim": 32, "vocab_size": 61}
    config = transformers.OPTConfig(**sizes, num_hidden_layers=1, num_attention_heads=4)
    return transformers.OPTForCausalLM(config)


def reads_mask(gm, name="mask"):
    """Whether the graph reads the values of the mask that it is given, and not only its shape."""
    given = [node for node in gm.graph.find_nodes(op="placeholder") if name in node.name]
    assert given
    return any(user.target is not torch.ones_like for node in given for user in node.users)


@pytest.mark.parametrize("make", [llama, long(opt)])
def test_ones_and_padding_have_a_graph_each(make, set_up):
    model, tokens = make().eval(), text()["input_ids"]
    ones, left, right = (torch.ones_like(tokens) for _ in range(3))
    left[0, :2] = right[1, -3:] = 0
    given = (ones, left, ones.clone(), right)
    want = [model(tokens, attention_mask=mask).logits[mask == 1] for mask in given]
    graphs = set_up(model)
    assert_rounded([model(tokens, attention_mask=mask).logits[mask == 1] for mask in given], want)
    assert [reads_mask(gm) for gm in graphs] == [False, True]


@pytest.mark.long
def test_positions_that_restart_are_packed_sequences_only_without_a_mask(set_up):
    model, tokens = llama().eval(), text(8)["input_ids"]
    positions = (torch.arange(8) % 4).expand_as(tokens)

    def logits():
        given = (torch.ones_like(tokens), None)
        return [model(tokens, mask, positions, use_cache=False).logits for mask in given]

    want = logits()
    graphs = set_up(model)
    assert_rounded(logits(), want)
    assert not torch.allclose(*want, atol=1e-2) and not reads_mask(graphs[0], "args_1")
    assert graphs.dtypes("scaled_dot_product_attention") == [BF16] * 2


@pytest.mark.long
def test_a_decoding_step_does_not_look_at_its_mask(set_up, monkeypatch):
    found, all_ones = [], masks.all_ones
    monkeypatch.setattr(masks, "all_ones", lambda *a: found.append(all_ones(*a)) or found[-1])
    set_up(model := llama().eval())
    tokens, cache = prompt()["input_ids"], transformers.DynamicCache()
    with torch.no_grad():
        for new, length in ((tokens[:, :6], 6), (tokens[:, 6:], 7)):
            model(new, attention_mask=torch.ones(len(tokens), length), past_key_values=cache)
    assert found == [("attention_mask",), ()]
