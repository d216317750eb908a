import torch


def assert_same(got, expected, tolerance):
    if isinstance(got, dict):
        assert got.keys() == expected.keys()
        got, expected = list(got.values()), list(expected.values())
    if isinstance(got, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair, tolerance)
    elif isinstance(got, str):
        assert got == expected
    else:
        torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
