import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from trainer_bridge.ppo.passes.logprobs import chunked_logprobs

POSITIONS, SIZE, VOCAB_SIZE = 37, 8, 301
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def inputs():
    torch.manual_seed(0)
    shapes = (POSITIONS, SIZE), (VOCAB_SIZE, SIZE), (VOCAB_SIZE,)
    hidden, weight, bias = (torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes)
    token_ids = torch.randint(VOCAB_SIZE, (POSITIONS,), device=DEVICE)
    token_ids[:2] = torch.tensor([0, VOCAB_SIZE - 1])
    return hidden, weight, bias, token_ids, torch.rand(POSITIONS, device=DEVICE) + 0.5


@pytest.mark.parametrize("slice_logits", [1, POSITIONS * 50, 10**9])
@pytest.mark.parametrize("softcap", [None, 3.0])
def test_values_and_gradients_equal_the_unchunked_ones(slice_logits, softcap):
    hidden, weight, bias, token_ids, temperatures = inputs()
    logits = hidden @ weight.T + bias
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    expected = (logits / temperatures[:, None]).log_softmax(1)[range(POSITIONS), token_ids]
    options = {"bias": bias, "softcap": softcap, "slice_logits": slice_logits}
    actual = chunked_logprobs(hidden, weight, token_ids, temperatures, **options)
    assert_close(actual, expected)
    upstream = torch.randn_like(expected)
    gradients = [torch.autograd.grad(result, (hidden, weight, bias), upstream) for result in (actual, expected)]
    assert_close(*gradients, atol=2e-5, rtol=1e-4)


def test_bfloat16_states_give_float32_logprobs_and_weight_gradients():
    hidden, weight, _, token_ids, temperatures = inputs()
    results = [
        chunked_logprobs(h, weight, token_ids, temperatures, slice_logits=999) for h in (hidden.bfloat16(), hidden)
    ]
    assert_close(*results, atol=0.15, rtol=0)
    assert_close(*(torch.autograd.grad(result.sum(), weight) for result in results), atol=0.3, rtol=0.05)


def test_no_tensor_the_size_of_the_logits_ever_exists():
    sizes = []

    class RecordSizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    hidden, weight, _, token_ids, temperatures = inputs()
    with RecordSizes():
        chunked_logprobs(hidden, weight, token_ids, temperatures, slice_logits=POSITIONS * 20).sum().backward()
    assert max(sizes) == weight.numel() < POSITIONS * VOCAB_SIZE / 4
