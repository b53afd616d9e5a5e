"""``resize_segmentation`` under the patch gives the original's labels, voxel for voxel."""

import contextlib
import inspect
import pickle
import sys
import types

import numpy as np
import pytest
from support.modules import patched
from support.peers import require

import subpixel as sp
from subpixel.compat.operators import warm_up

NAME = "batchgenerators.augmentations.utils"
# Halving, and ratios such as 3/2 and 5/6, at which rounding settles many ties; and axes of 1 or that stay.
SHAPES = [
    ((20, 40, 48), (10, 20, 24)),
    ((12, 10, 20), (18, 15, 30)),
    ((15, 24, 28), (9, 20, 42)),
    ((11, 13, 37), (17, 13, 23)),
    ((1, 30, 2), (3, 45, 37)),
    ((50, 70), (75, 105)),
    ((140, 150), (70, 90)),
]


@pytest.fixture
def utils():
    require("batchgenerators")
    return require(NAME)


@contextlib.contextmanager
def serving(calls):
    with patched(), sp.backend("cpu"):  # Otherwise the original keeps a process's first calls.
        yield
        rows = [row for row in sp.patch_report().replaced if row.name == f"{NAME}.resize_segmentation"]
        assert [row.calls for row in rows] == [calls]


def masks(shape):
    """Noise of two labels and of five, and blocks of three voxels."""
    random = np.random.default_rng(0)
    noise = random.integers(-1, 4, shape).astype(float)
    return [noise % 2 + 1, noise, noise[np.ix_(*[np.arange(n) // 3 for n in shape])]]


def assert_served_alike(utils, calls, **options):
    wanted = [utils.resize_segmentation(labels, size, 1, **options) for labels, size in calls]
    with serving(len(calls)):
        found = [utils.resize_segmentation(labels, size, 1, **options) for labels, size in calls]
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(
    "rule", ["nearest", *[pytest.param(rule, marks=pytest.mark.slow) for rule in ("lowest", "highest")]]
)
def test_each_rule_for_ties(utils, rule):
    calls = [(labels, size) for shape, size in SHAPES for labels in masks(shape)]
    assert_served_alike(utils, calls, seg_tiebreak=rule)


def test_releases_that_write_each_label_where_it_has_half(monkeypatch):
    resize, module = require("skimage.transform").resize, types.ModuleType(NAME)

    def resize_segmentation(segmentation, new_shape, order=3):
        labels = np.unique(segmentation)
        scores = [
            resize(1.0 * (segmentation == c), new_shape, order, "edge", anti_aliasing=False) for c in labels
        ]
        return np.select([score >= 0.5 for score in scores[::-1]], labels[::-1])

    module.resize_segmentation = resize_segmentation
    monkeypatch.setitem(sys.modules, NAME, module)
    assert_served_alike(module, [(labels, size) for shape, size in SHAPES[:5] for labels in masks(shape)])


def test_dtypes_strides_and_numpy_shapes(utils):
    volume, size = masks((50, 3, 70))[1], np.array([75, 105])
    views = [volume[:, 1], volume[::-1, 0], volume[:, 2].T]
    views += [abs(volume[:, 0]).astype(dtype) for dtype in ("?", "u1", "i2", "i4", "u8", "f2", "f4")]
    assert_served_alike(utils, [(view, size) for view in views])


def test_what_the_original_keeps(utils):
    labels = masks((50, 70))[1]
    calls = [(labels, (75, 105), order) for order in (0, 3)]
    calls += [(x, (75, 105), 1) for x in (labels / 2, labels * 2.0**40, labels[:0], np.ma.array(labels))]
    calls.append((labels, (7, 9), 1))
    wanted = [utils.resize_segmentation(*call) for call in calls]
    with serving(0):
        for call, theirs in zip(calls, wanted, strict=True):
            found = utils.resize_segmentation(*call)
            assert (found.dtype, found.shape) == (theirs.dtype, theirs.shape)
            assert call[2] == 3 or call[0].size == 0 or np.isin(found, call[0]).all()
        with pytest.raises(ValueError, match="unknown seg_tiebreak"):
            utils.resize_segmentation(labels, (75, 105), 1, seg_tiebreak="half")
        with pytest.raises(AssertionError, match="same dimensionality"):
            utils.resize_segmentation(labels, (75, 105, 2), 1)


def test_a_short_program_stays_on_the_original(utils, monkeypatch):
    monkeypatch.setattr("subpixel.compat.targets.batchgenerators._warm_up", warm_up.WarmUp())
    with patched():
        utils.resize_segmentation(masks((50, 70))[1], (75, 105), 1)
        assert warm_up.NOT_REPAID in [row.why for row in sp.patch_report().left]


def test_it_pickles_and_is_restored(utils):
    original = utils.resize_segmentation
    with patched():
        assert pickle.loads(pickle.dumps(utils.resize_segmentation)) is utils.resize_segmentation
        assert inspect.signature(utils.resize_segmentation) == inspect.signature(original)
    assert utils.resize_segmentation is original


@pytest.mark.parametrize(("separate_z", "calls"), [(False, 1), (True, 6)])
def test_nnunet_which_imported_the_name_earlier(utils, separate_z, calls):
    resampling = require("nnunetv2.preprocessing.resampling.default_resampling")
    labels = masks((50, 70, 6))[1].astype(np.int8)[None]
    arguments = labels, np.array([75, 105, 6]), (1.5, 1.5, 5), (1, 1, 5), True, 1, 0, separate_z
    wanted = resampling.resample_data_or_seg_to_shape(*arguments)
    with serving(calls):
        np.testing.assert_array_equal(
            resampling.resample_data_or_seg_to_shape(*arguments), wanted, strict=True
        )
