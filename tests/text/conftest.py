import pytest
import torch
from support.models.sentence import save_bert, save_t5_embedder
from support.servers.serving import serving

from serrate.engine_builder import build_engine


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    return save_t5_embedder(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("text") / "ranker", labels=1)


@pytest.fixture(scope="session")
def embedder_engine(embedder):
    # Not TensorRT, as tests read and spoil the files that hold its weights.
    backend = "torch" if torch.cuda.is_available() else "onnxruntime"
    return build_engine(embedder, backend=backend, max_batch_size=8, max_num_tokens=100)


@pytest.fixture(scope="session")
def reranker_engine(reranker):
    return build_engine(reranker, max_batch_size=8)


@pytest.fixture(scope="session")
def sentence_transformer(embedder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(embedder), device="cpu", local_files_only=True)


@pytest.fixture(scope="session")
def cross_encoder(reranker):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(reranker), device="cpu", local_files_only=True)


@pytest.fixture(scope="session")
def server(embedder_engine, reranker_engine):
    with serving(embedder_engine, reranker_engine) as running:
        yield running
