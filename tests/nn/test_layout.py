"""Named tensors in one vector."""

import numpy as np
import pytest
import tensorflow as tf

from tfdist.nn.layout import Layout


@pytest.mark.parametrize("shapes", [[(3,), (4, 8), (), (16,), (5, 1), (0, 2)], [(2, 8)], [(3,)]])
def test_tensors_and_arrays_lie_alike_and_aligned_pieces_are_not_copied(shapes):
    rng = np.random.default_rng(0)
    arrays = {str(index): np.float32(rng.random(shape)) for index, shape in enumerate(shapes)}
    layout = Layout(arrays)
    vector = layout.pack(arrays)
    np.testing.assert_array_equal(vector, layout.pack_arrays(arrays))
    for pieces in (layout.unpack(vector), tf.function(layout.unpack, autograph=False)(vector)):
        assert list(pieces) == list(arrays)
        for name, piece in pieces.items():
            np.testing.assert_array_equal(piece, arrays[name], strict=True)
            if arrays[name].size and arrays[name].size % 16 == 0:
                assert np.shares_memory(np.asarray(piece), np.asarray(vector))
