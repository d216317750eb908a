import pytest

from eagermesh.core.devices import DeviceName
from eagermesh.core.errors import InvalidArgumentError

WHOLE = "/job:worker/replica:0/task:12/device:CPU:0"


@pytest.mark.parametrize(
    ("text", "spelt"),
    [
        (WHOLE, WHOLE),
        ("job:ps-1/task:0", "/job:ps-1/task:0"),
        ("task:1", "/task:1"),
        ("cpu:0", "/device:CPU:0"),
        ("/task:1/CPU:2", "/task:1/device:CPU:2"),
    ],
)
def test_names_are_spelt_one_way(text, spelt):
    assert str(DeviceName.parse(text)) == spelt


@pytest.mark.parametrize("text", ["", "/", "worker", "/task:x", "/task:-1", "/task:1/job:a", "/task:1/task:2", 3, None])
def test_malformed_names_are_refused_with_an_example(text):
    with pytest.raises(InvalidArgumentError, match="/job:worker/task:1"):
        DeviceName.parse(text)


def test_open_parts_match_anything_and_come_from_the_outer_name():
    whole = DeviceName.parse(WHOLE)
    assert DeviceName.parse("/task:12").matches(whole)
    assert not DeviceName.parse("/task:0").matches(whole)
    assert str(DeviceName.parse("/task:0").within(whole)) == WHOLE.replace("12", "0")
