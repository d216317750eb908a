import pytest

from tests.support.groups import LARGE, thread_ranks


@pytest.fixture(params=["auto", "tcp"])
def transport(request):
    return request.param


@pytest.fixture(params=[pytest.param(None, id="mesh"), pytest.param(LARGE, id="large", marks=pytest.mark.slow)])
def group_limits(request):
    return request.param


@pytest.fixture
def pair(transport, group_limits):
    with thread_ranks(2, transport, group_limits) as ranks:
        yield ranks


@pytest.fixture
def trio(transport, group_limits):
    with thread_ranks(3, transport, group_limits) as ranks:
        yield ranks
