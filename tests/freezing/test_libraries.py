"""``freeze=True`` on models of transformers and PEFT."""

import copy
from pathlib import Path

import peft
import pytest
import torch
import transformers

import amp_fx
from amp_fx import AmpFxError
from amp_fx.compat.frozen_weights import is_freed
from amp_fx.freezing.store import packed_tensors
from tests.support import EAGER, PINNED, Graphs, error

SIZES = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 1024, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
GREEDY = {"do_sample": False, "min_new_tokens": 3, "max_new_tokens": 3}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def llama():
    config = transformers.LlamaConfig(**SIZES, **HEADS, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config).eval()


def test_a_loaded_model_generates_from_one_copy_and_lets_its_file_go(tmp_path):
    (plain := llama()).save_pretrained(tmp_path)
    model, ids = type(plain).from_pretrained(tmp_path), torch.randint(1024, (1, 9))
    amp_fx.compile(model, **EAGER, dtype="int8", freeze=True, keep_weights=False)
    output = model.generate(ids, **GREEDY, output_logits=True, return_dict_in_generate=True)
    want = plain(output.sequences[:, :-1]).logits[:, -3:]
    assert 1e-3 < error(torch.stack(output.logits, 1), want) < 0.04
    assert [t.dtype for t in packed_tensors(model)] == [torch.bfloat16, *[torch.int32] * 7]
    assert all(is_freed(weight) for weight in model.parameters() if weight.dim() > 1)
    assert not (maps := Path("/proc/self/maps")).exists() or str(tmp_path) not in maps.read_text()
    with pytest.raises(AmpFxError, match="keep_weights=False"):
        model.save_pretrained(tmp_path / "again")
    model.load_state_dict(plain.state_dict())
    assert error(model.state_dict(), plain.state_dict()) == 0


@pytest.mark.long
def test_an_encoder_leaves_a_shared_table_for_the_check_of_its_decoder():
    sizes = {"d_model": 64, "d_kv": 32, "d_ff": 128, "vocab_size": 1024, "num_heads": 2}
    config = transformers.T5Config(**sizes, num_layers=1, decoder_start_token_id=0)
    model, ids = transformers.T5ForConditionalGeneration(config).eval(), torch.randint(1024, (1, 9))
    plain = copy.deepcopy(model)
    model = copy.deepcopy(amp_fx.compile(model, **EAGER, freeze=True, keep_weights=False))
    model.encoder(ids)
    assert not is_freed(model.shared.weight)
    model.generate(ids, **GREEDY)
    assert is_freed(model.shared.weight)
    assert sum(each.shape == (1024, 64) for each in packed_tensors(model)) == 1
    given = {"input_ids": ids, "decoder_input_ids": ids}
    assert 1e-4 < error(model(**given).logits, plain(**given).logits) < 0.03


@pytest.mark.long
def test_merging_and_unmerging_an_adapter_is_seen():
    config = peft.LoraConfig(target_modules=["v_proj", "up_proj"], lora_alpha=64)
    config.init_lora_weights = False
    model, ids = peft.get_peft_model(llama(), config).eval(), torch.randint(1024, (2, 9))
    want = model(ids).logits
    with model.disable_adapter():
        assert error(model(ids).logits, want) > 0.2
    amp_fx.compile(model, **EAGER, freeze=True)
    for change in (model.eval, *(model.merge_adapter, model.unmerge_adapter) * 2):
        change()
        assert 1e-4 < error(model(ids).logits, want) < 0.03
    assert 1e-4 < error(model.merge_and_unload()(ids).logits, want) < 0.03


@pytest.mark.long
def test_the_experts_of_a_mixture_are_frozen():
    config = transformers.MixtralConfig(**SIZES, **HEADS, num_local_experts=4)
    model, ids = transformers.MixtralForCausalLM(config).eval(), torch.randint(1024, (2, 9))
    want, graphs = model(ids).logits, Graphs()
    amp_fx.compile(model, **PINNED, inner=graphs, freeze=True, keep_weights=False)
    for _ in range(2):
        assert 1e-4 < error(model(ids).logits, want) < 0.03
    experts = [weight for weight in model.parameters() if weight.dim() == 3]
    assert len(experts) == 2 and all(map(is_freed, experts))
