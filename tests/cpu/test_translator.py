"""Translated kernels compute what Python does when it runs the same functions."""

import itertools
import math
import re
from typing import NamedTuple

import numpy as np
import pytest

from subpixel.cpu import isa, memory, native, views, work
from subpixel.cpu.kernels import compiler
from subpixel.cpu.kernels.bridge import Native, inlined, inlined_kernel, kernel, primitive, row_of
from subpixel.cpu.kernels.vector import constant
from subpixel.cpu.records import Doubles, Ints, Reals

WIDTH = 17
WHOLE = (-(2**30), -7, -2, -1, 0, 1, 2, 3, 9)
REAL = (-math.inf, -2.5, -1.0, -0.0, 0.0, 0.1, 1.0, 3.75, math.inf, math.nan)


class Job(NamedTuple):
    ints: Ints
    doubles: Doubles
    singles: Reals
    out: Doubles


class Pair(NamedTuple):
    first: int
    second: int = 5


def integers(job, task):
    a, b, at = job.ints[2 * task], job.ints[2 * task + 1], task * WIDTH
    if b:
        job.out[at], job.out[at + 1] = divmod(a, b)
        job.out[at + 2], job.out[at + 3], job.out[at + 4] = a // b, a % b, a / b
    job.out[at + 5], job.out[at + 6], job.out[at + 7] = a >> 1, (a ^ b) & ~b | 4, -a << 2
    job.out[at + 8], job.out[at + 9], job.out[at + 10] = a or b, a and b, not a
    job.out[at + 11], job.out[at + 12] = -2 < a <= b != 3, min(a, b, 2) + max(a, b) * abs(b)
    job.out[at + 13], job.out[at + 14] = int(a < b) + (a != b) - (a == 0), a // 4 + a % -3


def floats(job, task):
    a, b, at = job.doubles[2 * task], job.doubles[2 * task + 1], task * WIDTH
    job.out[at], job.out[at + 1], job.out[at + 2], job.out[at + 3] = min(a, b), max(a, b), a / b, -a
    job.out[at + 4], job.out[at + 5], job.out[at + 6], job.out[at + 7] = a != b, a == b, not a < b, bool(a)
    job.out[at + 8], job.out[at + 9], job.out[at + 10] = np.ceil(a), abs(a) ** 3, np.float32(a)
    job.out[at + 11] = math.isnan(a) + 2 * math.isinf(a) + 4 * math.isfinite(a)
    if math.isfinite(a):
        job.out[at + 12], job.out[at + 13] = (
            int(a) + 10 * math.floor(a) + 100 * math.ceil(a),
            math.sqrt(abs(a)),
        )
    job.out[at + 14] = job.singles[2 * task] * job.singles[2 * task + 1]  # rounded to float32
    job.out[at + 15] += a or b
    job.out[at + 16] = remainder(a, b, math)


def remainder(a, b, xp):
    return a % b * xp.sqrt(4.0)


def paths(job, task):
    pair, at = row_of(Pair, job.ints, task), task * WIDTH
    a, b = max(pair.first, -3), max(pair.second, -3)
    total, name = 0, (a, b)
    for i in range(a, b + 2):
        name = i  # of another sort from here on
        for j in range(3):
            if j == i:
                continue
            if j > b:
                break
            total += name * j + 0.5  # an integer until now
        if total > 20:
            break
    job.out[at] = total
    for i in range(b, a, -2):
        job.out[at + 1] += i
    for i in range(a, b, a or 1):
        job.out[at + 2] += i
    x, y = 0, 1
    while True:
        x, y = y, x + y
        if y > a:
            break
    (job.out[at + 3], job.out[at + 4]), job.out[at + 5] = search(Pair(first=a), limit=b)
    job.out[at + 6], job.out[at + 7] = x, halved(a) + halved(b + 0.5)


@kernel
def search(pair, limit, step=2):
    for index in range(limit):
        if index * step > pair.first:
            return pair._replace(first=index), 0.5
    return Pair(-1, limit), 1


@inlined_kernel
def halved(number):
    if number < 0:
        return 0
    return number / 2


def computed(function, monkeypatch):
    ints, doubles = (
        np.array([*itertools.product(x, x)], kind).ravel() for x, kind in ((WHOLE, "i8"), (REAL, "f8"))
    )
    tasks = len(doubles if function is floats else ints) // 2
    arrays = Job(ints, doubles, doubles.astype("f4"), np.zeros(tasks * WIDTH))
    monkeypatch.setattr(compiler.pkgutil, "resolve_name", lambda _: kernel(function))
    monkeypatch.setattr(native.cache, "find", lambda _: None)
    monkeypatch.setattr(native.cache, "write", lambda *_: None)
    monkeypatch.setattr(native.Kernel, "modules", lambda _: [])
    job = Job(*map(memory.address, arrays))
    work.run(work.prepare(f"test:{function.__name__}", views.FLOAT32, tasks, (job,), workers=1))
    return arrays, tasks


@pytest.mark.parametrize("function", [integers, floats, paths])
def test_a_kernel_agrees_with_python(function, monkeypatch):
    arrays, tasks = computed(function, monkeypatch)
    monkeypatch.setattr(Native, "__call__", lambda self, *a, **k: self.function(*a, **k))
    plain = arrays._replace(ints=arrays.ints.tolist(), out=np.zeros_like(arrays.out))
    with np.errstate(all="ignore"):
        for task in range(tasks):
            function(plain, task)
    np.testing.assert_array_equal(arrays.out.reshape(-1, WIDTH), plain.out.reshape(-1, WIDTH))
    assert (np.signbit(arrays.out) == np.signbit(plain.out))[plain.out == 0].all()


def test_no_integer_division_traps(monkeypatch):
    def divisions(job, task):
        zero, minus_one = job.ints[9], job.ints[7]
        job.out[task] = task // zero + task % zero + (zero + -(2**63)) // minus_one

    arrays, _ = computed(divisions, monkeypatch)
    assert (arrays.ints[9], arrays.ints[7]) == (0, -1) and not arrays.out.any()


@primitive
def never():
    raise AssertionError("a branch that cannot be taken was written")


@inlined
def is_wanted():
    return constant(False)


def test_a_constant_prunes_a_branch(monkeypatch):
    def pruned(job, task):
        job.out[task] = never() if is_wanted() and task else 3

    assert computed(pruned, monkeypatch)[0].out[0] == 3


def unset(job, task):
    if task:
        x = 1
    job.out[0] = x


def two_sorts(job, task):
    job.out[0] = job.out if task else 1


def listed(job, task):
    job.out[0] = [1, 2][task]


def printing(job, task):
    print(task)


def float_index(job, task):
    job.out[task / 2] = 1


def after_a_loop(job, task):
    for task in range(job.ints[0]):  # noqa: B007
        pass
    job.out[0] = task


@pytest.mark.parametrize(
    ("function", "line", "message"),
    [
        (unset, 3, "x is not defined on every path"),
        (two_sorts, 1, "different sorts"),
        (listed, 1, "cannot contain `[1, 2]`"),
        (printing, 1, "cannot call <built-in function print>"),
        (float_index, 1, "an index must be an integer"),
        (after_a_loop, 3, "task is not defined"),
    ],
)
def test_what_cannot_be_translated_is_named_with_its_line(function, line, message, monkeypatch):
    monkeypatch.setattr(compiler.pkgutil, "resolve_name", lambda _: kernel(function))
    place = f"test_translator.py:{function.__code__.co_firstlineno + line}: "
    with pytest.raises(TypeError, match=re.escape(place) + ".*" + re.escape(message)):
        compiler.build("test:any", "f", None, (Job,), isa.current())
