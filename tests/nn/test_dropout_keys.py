from unittest import mock

import torch
from helpers import TINY

from fastdetr.config import ModelConfig
from fastdetr.nn.transformer import Transformer
from fastdetr.reference.dropout import draw_keys, supplied

CPU = torch.device("cpu")


def gradients(transformer):
    torch.manual_seed(1)
    grid = torch.randn(2, 32, 5, 3)
    decoded, _ = transformer(grid, None, torch.randn(7, 32), grid)
    return torch.autograd.grad(decoded, list(transformer.parameters()), torch.randn_like(decoded))


def test_supplied_keys_are_handed_out_once_and_then_new_ones_are_drawn():
    with supplied(torch.arange(12, dtype=torch.int32)):
        first, second, third = [draw_keys(count, device=CPU) for count in (3, 6, 2)]
    assert first.tolist() == [0, 1, 2] and second.tolist() == [4, 5, 6, 7, 8, 9] and third.abs().min() > 12


def test_the_encoder_and_the_decoder_draw_once_each_and_recomputed_layers_drop_the_same():
    transformer = Transformer(ModelConfig(**TINY, dropout=0.3))
    with mock.patch.object(torch, "randint", side_effect=torch.randint) as randint:
        expected = gradients(transformer)
    assert randint.call_count == 2
    transformer.encoder.checkpointing = transformer.decoder.checkpointing = True
    torch.testing.assert_close(gradients(transformer), expected)
