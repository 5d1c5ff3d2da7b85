import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread_for_tiny_models(request):
    """Threads that wait on each other cost these models more than their arithmetic."""
    threads = torch.get_num_threads()
    torch.set_num_threads(threads if request.node.get_closest_marker("hub") else 1)
    yield
    torch.set_num_threads(threads)
