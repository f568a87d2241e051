import random

import pytest

from pytest_muster.util.sizes import format_size, parse_size

GiB = 2**30


@pytest.mark.parametrize(
    ("value", "size"),
    [
        ("8GiB", 8 * GiB), ("8 gib", 8 * GiB), ("8Gi", 8 * GiB), ("8 GB", 8 * 10**9),
        ("8gb", 8 * 10**9), ("512m", 512 * 2**20), ("1.5g", 3 * GiB // 2), (".5K", 512),
        ("1kB", 1000), ("2T", 2**41), ("1.1 GB", 1_100_000_000),
        (" 8\N{NO-BREAK SPACE}G\n", 8 * GiB),
        ("4096", 4096), ("12 B", 12), ("12 bytes", 12), ("100e6", 10**8), ("1_000", 1000),
        ("0", 0), (4096, 4096), (100e6, 10**8), (0.5, 1), (2**63 + 1, 2**63 + 1),
    ],
)  # fmt: skip
def test_reads_sizes_as_people_write_them(value, size):
    assert parse_size(value) == size
    assert type(parse_size(value)) is int


@pytest.mark.parametrize(
    "value",
    [
        "", "GB", "-1", "-1GB", "1,5GB", "1,000", "1 000", "1.2.3", "8 XB", "8 iB", "50%", "nan",
        "inf", "1e999999999", "9" * 65, -1, -0.5, True, False, float("nan"), float("inf"),
        None, [1],
    ],
)  # fmt: skip
def test_refuses_anything_else(value):
    with pytest.raises(ValueError, match="expected a size such as") as error:
        parse_size(value)
    assert repr(value) in str(error.value)


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (0, "0 B"), (1023, "1023 B"), (1024, "1 KiB"), (GiB - 1, "1 GiB"),
        (3 * GiB // 2, "1.5 GiB"), (-2048, "-2 KiB"), (2**61, "2048 PiB"),
    ],
)  # fmt: skip
def test_formats(size, text):
    assert format_size(size) == text


def test_a_formatted_size_reads_back():
    rng = random.Random(0)
    for size in (int(2 ** rng.uniform(0, 60)) for _ in range(500)):
        assert parse_size(format_size(size)) == pytest.approx(size, rel=0.05)
