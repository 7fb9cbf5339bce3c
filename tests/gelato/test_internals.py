"""The undocumented APIs of transformers and accelerate that gelato depends on."""

import inspect

import pytest
import torch
from accelerate import cpu_offload
from torch import nn
from transformers import DynamicLayer, GPT2LMHeadModel, MambaForCausalLM

from gelato.integrations.transformers import internals
from gelato.integrations.transformers.runner.kv_cache import PreallocatedLayer
from tests.gelato.toys import make_letter_tokenizer, make_tiny_model


@pytest.mark.parametrize("model_class", [GPT2LMHeadModel, MambaForCausalLM])
def test_forward_has_one_of_the_cache_argument_names(model_class):
    parameters = inspect.signature(model_class.forward).parameters
    assert parameters.keys() & internals.get_cache_argument_names()


def test_bert_has_a_masked_lm_variant_and_gpt2_does_not():
    assert internals.has_masked_lm_variant("bert")
    assert not internals.has_masked_lm_variant("gpt2")


def test_gpt2_has_an_unfused_tanh_gelu():
    activation = make_tiny_model(make_letter_tokenizer("ab")).transformer.h[0].mlp.act
    fused = nn.GELU(approximate="tanh")
    assert internals.is_unfused_tanh_gelu(activation)
    assert not internals.is_unfused_tanh_gelu(fused)
    inputs = torch.linspace(-5, 5, 101)
    torch.testing.assert_close(activation(inputs), fused(inputs))


def test_an_offloaded_module_has_an_execution_device():
    module = nn.Linear(2, 2)
    assert internals.get_execution_device(module) is None
    cpu_offload(nn.Sequential(module), execution_device=torch.device("cpu"))
    assert internals.get_execution_device(module) == torch.device("cpu")


def test_a_preallocated_layer_matches_a_dynamic_layer():
    keys, values = torch.randn(2, 3, 2, 5, 4, generator=torch.Generator().manual_seed(0))
    expected = DynamicLayer()
    actual = PreallocatedLayer(*expected.update(keys[:2, :, :4], values[:2, :, :4]), 1)
    for layer in expected, actual:
        layer.reorder_cache(torch.tensor([1, 0, 1]))
        layer.update(keys[:, :, 4:], values[:, :, 4:])
    torch.testing.assert_close((actual.keys, actual.values), (expected.keys, expected.values))
    assert actual.get_seq_length() == expected.get_seq_length()
