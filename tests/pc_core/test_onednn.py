import pytest
import torch

from pc_core import onednn


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_private_operator_matches_linear(has_bias):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(2, 3, 8, generator=generator)
    weight = torch.randn(5, 8, generator=generator)
    bias = torch.randn(5, generator=generator) if has_bias else None
    expected = torch.nn.functional.linear(inputs, weight, bias)
    torch.testing.assert_close(onednn.compute_linear(inputs, weight, bias), expected)
