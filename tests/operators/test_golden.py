"""Results and gradients that MXNet and Paddle computed."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.evaluation import assert_strictly_close, widen

import subpixel as sp
from subpixel.catalog import Case

FILES = sorted((Path(__file__).parents[1] / "golden").glob("*.npz"))


def test_no_file_is_missing():
    assert len(FILES) == 17


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_golden_file(path, backend):
    with np.load(path) as file:
        arrays = dict(file)
    options, grad = json.loads(str(arrays.pop("options"))), arrays.pop("grad_output")
    recorded = [key for key in arrays if key == "output" or key.startswith("grad_")]
    expected = {key.removeprefix("grad_"): arrays.pop(key) for key in recorded}

    actual = backend.evaluate(
        Case(getattr(sp, path.stem.split("-")[1]), path.stem, arrays, options), grad=grad
    )

    assert sorted(actual) == sorted(expected)
    for name in expected:
        assert_strictly_close(widen(actual[name]), expected[name], 0, 1e-9, err_msg=name)
