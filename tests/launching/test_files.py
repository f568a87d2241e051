import json

import pytest

from pytest_muster.tools.launch import documents
from pytest_muster.tools.launch.placement import read_matrix
from pytest_muster.tools.launch.topology import read_mapping, read_topology
from pytest_muster.util.files import FileError
from support.clusters import cluster


@pytest.fixture
def saved(tmp_path):
    def save(text, name="file.json"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return save


def fault(read):
    with pytest.raises(FileError) as caught:
        read()
    return str(caught.value).partition("file.json")[2].removeprefix(": ")


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("links", 1, "target_global_id"), 9, "links[1].target_global_id: unknown device"),
        (("links", 0, "bandwidth"), "1,5", "links[0].bandwidth: expected a number"),
        (("links", 0, "bandwidth"), float("nan"), "links[0].bandwidth: expected a number"),
        (("links", 0, "type"), "USB", "links[0].type: expected one of"),
        (("devices", 0, "type"), "TPU", "devices[0].type: expected one of"),
        (("devices", 0, "global_id"), 1, "devices[0]: device 1 is already listed as machines[0]"),
        (("devices", 1, "local_id"), 0, "devices[1]: GPU 0 is already listed"),
        (("devices", 1, "local_id"), True, "devices[1].local_id: expected a whole number"),
        (("devices", 1, "local_id"), None, 'devices[1]: "local_id" is missing'),
        (("devices",), {}, "devices: expected a list, found an object"),
        (("addr",), "127.0.0.1", "addr: 127.0.0.1 is already the address of machines[0]"),
    ],
)
def test_a_topologys_fault_has_its_place(saved, path, value, message):
    document = cluster(2, 2)
    parent = document["machines"][1]
    for step in path[:-1]:
        parent = parent[step]
    parent[path[-1]] = value
    file = saved(json.dumps(document))
    assert fault(lambda: read_topology(file)).startswith(f"machines[1].{message}")


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        ('{"0": [0], "0": [1]}', '[0].ranks: "0" is given twice'),
        ('{"0": [0], "00": [1]}', "[0].ranks.00: rank 0 is already given at [0].ranks.0"),
        ('{"0": [0], "2": [1]}', "rank 1 is missing"),
        ("{}", "rank 0 is missing"),
        ('{"0": [0], "1": [0]}', "[0].ranks.1: GPU 0 is already taken by rank 0"),
        ('{"0": [0, 1]}', "[0].ranks.0: a rank takes exactly one GPU"),
        ('{"0": [2]}', "[0].ranks.0: unknown device"),
        ('{"first": [0]}', "[0].ranks.first: expected a whole number"),
        ('{"0": [0],}', ":1: is not valid JSON"),
    ],
)
def test_a_mappings_fault_has_its_place(saved, ranks, message):
    topology = read_topology(saved(json.dumps(cluster(1, 2)), "cluster.json"))
    file = saved(f'[{{"addr": "127.0.0.1", "ranks": {ranks}}}]')
    assert fault(lambda: read_mapping(documents.read(file), topology)).startswith(message)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[0, 1], [1]]", "[1]: expected 2 numbers"),
        ("[[0, -1], [1, 0]]", "[0][1]: expected a number, 0 or more, found -1"),
        ("[]", "expected a row for each rank"),
        ("[" * 100_000, "is nested too deeply"),
    ],
    ids=["ragged", "negative", "empty", "deep"],
)
def test_a_matrixs_fault_has_its_place(saved, text, message):
    assert fault(lambda: read_matrix(documents.read(saved(text)))).startswith(message)


def test_a_file_as_people_save_it(saved):
    clean = json.dumps(cluster(2, 2), indent=2)
    typed = clean.replace("\n", "\r\n").replace(": 50", ': "50.0"').replace('"GPU"', '"gpu"')
    typed = "\ufeff" + typed.replace('"7000"', '7000, "rack": null')
    assert read_topology(saved(typed)) == read_topology(saved(clean))


def test_a_huge_file_is_refused(saved):
    file = saved("")
    with file.open("ab") as stream:
        stream.truncate(2**30)
    assert fault(lambda: read_topology(file)) == "is over the limit of 64 MiB"
