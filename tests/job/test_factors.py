import pytest

from pytest_muster.history.export import profile_file
from pytest_muster.history.store.database import transaction
from pytest_muster.tools.ci.factors import MAX_ROWS, ParallelFactors
from pytest_muster.util.files import FileError
from support.recording import GIB, passed, record_run

HEADER = "unittest_case_name,gpu,parallel_factor,comment\n"


def read(tmp_path, text):
    (tmp_path / "table.csv").write_bytes(text.encode())
    return ParallelFactors(tmp_path / "table.csv")


@pytest.mark.parametrize(
    "text",
    [
        HEADER + 'ops -k small,X1,9,\n"ops -k ""small""",X1,3,last wins\nops -k small,X1 PCIe,5',
        "\ufeffUnittest Case Name; GPU ;Parallel_Factor\r\n;;\r\n\r\n ops  -k small ; X1 ; 3,0\r\n",
        'Factors\n\n"parallel_factor"\t"gpu"\t"unittest_case_name"\n3E0\tx1\tops\xa0-k small',
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    factors = read(tmp_path, text)
    assert [factors.get("ops -k 'small'", "X1"), factors.get("ops", "X1")] == [3, None]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name,gpu\n", ":1: expected a header"),
        (HEADER + "\nops,X1,2.5", ":3: parallel_factor is '2.5'"),
        (HEADER + "ops,,2", ":2: gpu is empty"),
        (HEADER + "x" * 200_000, ":2: is not CSV"),
        ("\n" * (MAX_ROWS + 1), "over the limit"),
    ],
    ids=["header", "number", "empty", "field", "rows"],
)
def test_a_bad_table_names_the_line_and_cause(tmp_path, text, cause):
    with pytest.raises(FileError, match=cause):
        read(tmp_path, text)


@pytest.mark.parametrize("case", ['-k "a, b"', "=x", "'quoted path'", "ops/test_a.py::t[x y]"])
def test_an_exported_table_is_read_back(tmp_path, case):
    attempt = passed("t", gpu_memory=(2 * GIB,), gpu_model="X1")
    history = tmp_path / "history"
    record_run(history, attempt, gpus={"X1": 10 * GIB}, properties={"muster.case": case})
    with transaction(history) as db:
        assert read(tmp_path, profile_file(db).decode()).get(case, "X1") == 5
