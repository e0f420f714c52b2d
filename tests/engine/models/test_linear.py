import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.models.linear import FLOAT4, GroupedLinear


def test_a_grouped_weight_is_its_level_less_the_zero_times_the_scale_plus_the_offset():
    linear = GroupedLinear(
        torch.tensor([[1, 7, 15]], dtype=torch.uint8),
        bits=4,
        group_size=2,
        scales=torch.tensor([[2.0, 10.0]]),
        zeros=torch.tensor([[1.0, 2.0]]),
        offsets=torch.tensor([[0.25, 0.5]]),
        table=FLOAT4,
    )
    assert linear.widened().weight.tolist() == [[-0.75, 10.25, -79.5]]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 30), st.integers(0, 23), st.integers(1, 24), st.booleans())
def test_a_part_of_grouped_levels_is_that_part_of_the_widened_matrix(group_size, first, width, is_shuffled):
    torch.manual_seed(0)
    scales, zeros, offsets = torch.randn(3, 300, -(-24 // group_size))
    linear = GroupedLinear(
        torch.randint(16, (300, 24), dtype=torch.uint8),
        torch.randn(300),
        bits=4,
        group_size=group_size,
        scales=scales,
        zeros=zeros,
        offsets=offsets,
        groups=torch.randperm(24) // group_size if is_shuffled else None,
    )
    where = slice(1, None, 2), slice(first, first + width)
    ours, expected = linear.part(*where).widened(), linear.widened().part(*where)
    assert torch.equal(ours.weight, expected.weight)
    assert ours.bias is expected.bias is None or torch.equal(ours.bias, expected.bias)
