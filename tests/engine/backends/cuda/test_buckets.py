import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine.backends.cuda.buckets import Buckets, bucket_sizes
from engine.backends.cuda.layout import NO_TABLE, lay_out
from engine.backends.protocol import FROM_HOST, StepLimits
from engine.backends.trial import trial_batch

TILE_TOKENS = 16
LIMITS = StepLimits(8192, 1024, 4096)
BUCKETS = Buckets(LIMITS, TILE_TOKENS, 250_000_000)


def test_sizes_end_at_the_largest_and_pad_a_large_step_by_an_eighth_at_most():
    assert bucket_sizes(1) == [1] and bucket_sizes(20) == [8, 16, 20]
    sizes = np.array(bucket_sizes(2048))
    assert (sizes[1:] / sizes[:-1])[sizes[:-1] >= 256].max() == 1.125


def test_a_small_model_has_graphs_for_larger_steps():
    assert (BUCKETS.all[0].tokens, Buckets(LIMITS, TILE_TOKENS, 77_000_000).all[0].tokens) == (2048, 4096)


@given(decodes=st.integers(0, 992), chunks=st.lists(st.integers(1, 20) | st.integers(1, 300), min_size=1, max_size=32))
def test_a_step_of_up_to_2048_tokens_has_a_bucket_in_which_each_token_is_in_one_tile(decodes, chunks):
    counts = [1] * decodes + chunks
    batch = trial_batch([range(count) for count in counts], [[index] for index in range(len(counts))], 100)
    layout = lay_out(batch, np.full_like(batch.tokens, FROM_HOST), TILE_TOKENS)
    if (bucket := BUCKETS.find(layout)) is None:
        assert sum(counts) > 2048
        return
    padded = bucket.unpack(torch.from_numpy(bucket.pack(layout)), torch.from_numpy(layout.blocks))
    tiles = torch.cat([padded.decode_tiles, padded.prefill_tiles]).view(-1, 3).tolist()
    covered = sorted((first + offset, table) for first, count, table in tiles for offset in range(count))
    assert covered == list(enumerate(np.repeat(range(len(counts)), counts)))
    assert padded.tokens[: sum(counts)].tolist() == batch.tokens.tolist()
    assert set(padded.token_tables[sum(counts) :].tolist()) <= {NO_TABLE}
    assert all(array.storage_offset() % 4 == 0 for array in padded)
