"""A leak is blamed on a name that is in the suite's code."""

import pytest

pytestmark = pytest.mark.forked_runs


def test_a_class_setup_is_not_called_by_the_name_of_pytests_wrapper(suite):
    suite.write(
        test_it="""
        import unittest
        class TestIt(unittest.TestCase):
            @classmethod
            def setUpClass(cls): cls.file = open(__file__)
            def test_it(self): pass
        """
    )
    result = suite.run("--muster-workers=1", "--muster-leaks=report", "-omuster_leak_grace=0")
    assert "the class fixture 'TestIt.setUpClass' left" in result.output
