import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import sparsedict as sd
from sparsedict.patches.grid import Grid, draw_corners, extract_patches_at
from sparsedict.patches.shapes import infer_patch_shape
from sparsedict.patches.tiling import fit_tile_shape, make_even_tiles, make_tiles


@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=4),
    st.sampled_from([(), (1,), (3,), (7,)]),
    st.sampled_from([np.uint8, np.float32, np.float64]),
    st.data(),
)
def test_round_trip_is_exact(lengths, channels, dtype, data):
    size = tuple(data.draw(st.integers(1, length)) for length in lengths)
    stride = tuple(data.draw(st.integers(1, side_length)) for side_length in size)
    array = (255 * np.random.default_rng(0).random((*lengths, *channels))).astype(dtype)
    patches = sd.extract_patches(array, size, stride)
    spans = [
        [
            slice(start, start + side_length)
            for start in sorted({*range(0, length - side_length, step), length - side_length})
        ]
        for length, side_length, step in zip(lengths, size, stride, strict=True)
    ]
    np.testing.assert_array_equal(patches, [array[region].ravel() for region in itertools.product(*spans)])
    np.testing.assert_array_equal(sd.assemble_patches(patches, array.shape, size, stride), array)


@pytest.mark.parametrize("max_values", [1, 300, 2000, 10**6])
@pytest.mark.parametrize(("shape", "size"), [((50, 2), (7,)), ((19, 14), 4), ((13, 9, 10, 2), (4, 3, 3))])
def test_blockwise_extraction_and_assembly_match_the_whole_array(rng, shape, size, max_values):
    grid, array = Grid(shape, size, 2), rng.random(shape)
    blocks = [block for block, _ in grid.iter_blocks(max_values)]
    patches = np.vstack([grid.extract_patches(array, block, float) for block in blocks])
    np.testing.assert_array_equal(patches, sd.extract_patches(array, size=size, stride=2))
    np.testing.assert_array_equal(
        patches, extract_patches_at(array, size, np.vstack([*map(grid.get_corners, blocks)]))
    )
    modified_patches = rng.random(patches.shape)
    stream, result = iter(modified_patches), np.full(shape, np.nan)
    for rows, slab in grid.assemble_slabs(
        lambda n: np.array([*itertools.islice(stream, n)]), float, max_values
    ):
        result[rows] = slab
    np.testing.assert_allclose(result, sd.assemble_patches(modified_patches, shape, size, 2))


def test_assemble_yields_the_first_slab_of_a_huge_signal_lazily():
    rows, slab = next(Grid((10**13,), (4,), 3).assemble_slabs(lambda n: np.ones((n, 4)), float, 40))
    assert rows == slice(0, 30)
    np.testing.assert_array_equal(slab, np.ones(30))


def test_sampling_reads_only_selected_patches(rng):
    huge_array = np.broadcast_to(np.arange(3, dtype=np.uint8), (10**5, 10**5, 10**5, 3))
    corners = draw_corners(Grid(huge_array.shape, (2, 2, 2)), 5, rng)
    np.testing.assert_array_equal(
        extract_patches_at(huge_array, (2, 2, 2), corners), np.tile([0, 1, 2], (5, 8))
    )


def test_overlaps_are_averaged():
    np.testing.assert_array_equal(sd.assemble_patches([[0, 0], [4, 4]], (1, 3), (1, 2)), [[0, 2, 4]])


def test_projection_does_not_materialize_all_patches(rng):
    image, T = rng.random((500, 500), np.float32), sd.random_projection(256, 4, random_state=0)
    expected = T.apply(sd.extract_patches(image, 16))
    sd.extract_patches(image, 16, projection=T)  # Exclude compilation from the measurement.
    tracemalloc.start()
    projected_patches = sd.extract_patches(image, 16, projection=T)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(projected_patches, expected, atol=1e-5)
    assert peak_bytes < len(expected) * 256 * 4 / 4


def test_invalid_geometry_raises_value_error():
    with pytest.raises(ValueError, match="smaller than a patch"):
        sd.extract_patches(np.ones((4, 9)), 5)
    with pytest.raises(ValueError, match="one axis for each entry"):
        sd.extract_patches(np.ones(9), 2)
    with pytest.raises(ValueError, match="stride must be"):
        sd.extract_patches(np.ones((9, 9)), 2, (1, 1, 1))
    with pytest.raises(ValueError, match="in no patch"):
        sd.assemble_patches(sd.extract_patches(np.ones((9, 9)), 2, 4), (9, 9), 2, 4)
    with pytest.raises(ValueError, match="patches must have shape"):
        sd.assemble_patches(np.ones((3, 4)), (9, 9), 2)


def test_sample_patches_skips_unusable_files(photos, caplog):
    (photos / "broken.jpg").write_text("not an image")
    Image.new("L", (3, 3)).save(photos / "tiny.png")
    patches = sd.sample_patches(photos, 6, 400, random_state=0)
    is_gray = (np.ptp(patches.reshape(len(patches), 36, 3), axis=2) == 0).all(axis=1)
    assert is_gray.mean() == pytest.approx(0.5, abs=0.05)
    assert [name in caplog.text for name in ("broken.jpg", "tiny.png", "notes.txt")] == [True, True, False]
    np.testing.assert_array_equal(patches, sd.sample_patches(photos, 6, 400, random_state=0, n_threads=1))


@given(st.lists(st.integers(1, 7), min_size=1, max_size=3), st.integers(0, 400), st.integers(0, 3))
def test_tiles_partition_the_array_in_c_order(shape, max_size, halo):
    indices = np.arange(np.prod(shape)).reshape(shape)
    tiles = list(make_tiles(shape, fit_tile_shape(shape, max_size), halo))
    core_regions = [indices[tile.padded][tile.core_in_padded].ravel() for tile in tiles]
    np.testing.assert_array_equal(np.concatenate(core_regions), indices.ravel())
    assert max(map(len, core_regions)) <= max(1, max_size)


def test_even_tiles_have_balanced_lengths():
    tiles = list(make_even_tiles((11,), (3,), halo=2))
    assert [tile.core for tile in tiles] == [(slice(0, 3),), (slice(3, 7),), (slice(7, 11),)]
    assert [tile.padded for tile in tiles] == [(slice(0, 5),), (slice(1, 9),), (slice(5, 11),)]


def test_patch_shape_is_inferred_from_the_feature_count():
    assert infer_patch_shape(192) == ((8, 8), 3)
    assert infer_patch_shape(216, 3) == ((6, 6, 6), 1)
    assert infer_patch_shape(30, channel_counts=(1, 5), size=(2, 3)) == ((2, 3), 5)
    assert infer_patch_shape(50) is None


def test_integers_that_float64_would_round_are_rejected():
    assert sd.extract_patches([-(2**53), 2**53], (2,)).tolist() == [[-(2**53), 2**53]]
    with pytest.raises(ValueError, match=f"array contains the integer {2**53 + 1}"):
        sd.extract_patches([0, 2**53 + 1], (2,))
    with pytest.raises(ValueError, match=f"patches contains the integer {-(2**63)}"):
        sd.assemble_patches([[-(2**63), 5]], (2,), (2,))
