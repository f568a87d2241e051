import random

from pytest_muster.selection.collected import Names


def test_a_slip_at_either_end_is_traced_among_many_names():
    generator = random.Random(0)
    names = [f"test_{n:05}_{generator.getrandbits(32):08x}_{n:05}.py" for n in range(5000)]
    index = Names(names)
    for name in generator.sample(names, 100):
        place = generator.randrange(len(name))
        assert index.nearest(f"{name[:place]}z{name[place:]}") == [name]
