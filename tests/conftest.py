import pytest
import torch

from hiradix._transfer.executor import gpu_problems

pytest.register_assert_rewrite("default_sizes", "support", "recurrent")


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail, instead of skipping, without a GPU"
    )


def pytest_collection_modifyitems(config, items):
    problems = ["torch sees no CUDA GPU"]
    if torch.cuda.is_available():
        problems = gpu_problems(torch.device("cuda", 0))
    if problems and config.getoption("--require-gpu"):
        raise pytest.UsageError("; ".join(problems))
    for item in items:
        if problems and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="; ".join(problems)))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
