"""`amp_fx.compile` on a pipeline of diffusers, which is too small for lowering to pay."""

import copy

import pytest
import torch

import amp_fx
from tests.recipes.models import draw, stable_diffusion
from tests.support import BF16, FP16, FP32, assert_rounded, matrix_dtypes

pytestmark = pytest.mark.long


@pytest.fixture
def pipeline():
    return stable_diffusion()


def test_each_of_a_pipelines_models_is_one_graph(pipeline, set_up):
    want = draw(pipeline)
    set_up(pipeline, cost_model=False)
    with amp_fx.collect() as collected:
        assert_rounded(draw(pipeline), want)
    assert [graph.calls for graph in collected.report.graphs] == [1, 2, 1]
    duplicate = copy.deepcopy(pipeline)
    ran = matrix_dtypes(draw, duplicate)
    assert ran.count(BF16) > 0.9 * len(ran)
    assert (
        matrix_dtypes(duplicate.vae.encode, want).count(FP32) == 1
    )  # the 1x1 convolution after it


def test_an_autoencoder_that_overflows_is_kept_out_of_float16(pipeline, set_up):
    set_up(pipeline, dtype="fp16", cost_model=False)
    latents = torch.randn(1, 4, 8, 8)
    assert set(matrix_dtypes(pipeline.vae.decode, latents)) == {FP32}
    pipeline.vae.register_to_config(force_upcast=False)
    set_up(pipeline, dtype="fp16", cost_model=False)
    assert FP16 in matrix_dtypes(pipeline.vae.decode, latents)
