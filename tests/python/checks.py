"""Runs the package on a device and a back end, and holds its results to the promised tolerances."""

import math
from functools import cached_property, partial
from typing import NamedTuple

import torch

import reference
import shared_results
import spanattn

RELATIVE_L2 = {torch.bfloat16: 3.7e-3, torch.float16: 5e-4, torch.float32: 1e-5, torch.float64: 1e-13}
EPSILONS = {torch.bfloat16: 4, torch.float16: 4, torch.float32: 32}
# A relative L2 error is a statistic: a handful of elements can exceed it by their own rounding.
FEWEST_FOR_L2 = 256


class Results(NamedTuple):
    out: torch.Tensor
    lse: torch.Tensor
    dq: torch.Tensor | None = None
    dk: torch.Tensor | None = None
    dv: torch.Tensor | None = None


class Target(NamedTuple):
    device: str
    backend: str
    cpu_level: str = ""  # by default the fastest
    tiles: str = ""  # of sm80; by default those that suit the GPU
    usual_dtype: str = ""  # of triton; by default float16

    def __str__(self):
        return "-".join(filter(None, self))

    @property
    def dtype(self):
        """The most exact of the back end's usual dtypes."""
        if self.cpu_level in ("avx512_bf16", "amx"):  # for any other they are `avx512`
            return torch.bfloat16
        if self.backend == "triton":
            return getattr(torch, self.usual_dtype or "float16")
        return torch.float16 if self.backend in ("sm90", "sm80") else torch.float32

    @property
    def environment(self):
        """The variables that choose its kernels."""
        settings = {"SPANATTN_CPU_LEVEL": self.cpu_level, "SPANATTN_SM80_TILES": self.tiles}
        return {name: value for name, value in settings.items() if value}

    def randn(self, *shape, dtype=None):
        return torch.randn(shape, device=self.device, dtype=torch.float32).to(dtype or self.dtype)

    def tensor(self, values, dtype=None):
        return torch.as_tensor(values, dtype=dtype, device=self.device)

    def inputs(self, batch, q_len, k_len, heads=2, key_heads=None, size=32, value_size=None, dtype=None):
        """Unit-normal q, k and v; with `batch=None` they have three axes."""
        lead, key_heads = (() if batch is None else (batch,)), key_heads or heads
        shapes = ((q_len, heads, size), (k_len, key_heads, size), (k_len, key_heads, value_size or size))
        return [self.randn(*lead, *shape, dtype=dtype) for shape in shapes]

    def attention(self, q, k, v, mask=None, **options):
        return spanattn.attention(q, k, v, mask, backend=self.backend, **options)

    def in_chunks(self, lengths, mask=None, **options):
        """A function for `differentiate`, which cuts the keys into chunks of those lengths."""
        return lambda q, k, v: spanattn.chunked_attention(
            q, k.split(lengths, 1), v.split(lengths, 1), mask, return_lse=True, backend=self.backend, **options
        )

    def run(self, q, k, v, mask=None, *, dout=None, dlse=None, **options):
        """`Results`, with gradients if `dout` is given, from an allocator whose free memory holds NaN."""
        dirty_allocator(q, k, v, q[..., 0].float())
        return differentiate(lambda *qkv: self.attention(*qkv, mask, return_lse=True, **options), q, k, v, dout, dlse)

    def check(self, *arguments, **options):
        """Asserts that it passes that `Trial`, and returns its results."""
        return Trial(*arguments, **options).check(self)


class Trial:
    """A call whose results must be those of the plain mask `visible`, on any back end of its device.

    `inside` is the plain mask of the sequences alone; tokens that take no part in it are filled with NaN.
    `plain_options` are the reference's options, where they differ from the package's. `unit_normal` is as in
    `Expected.assert_matches`.
    """

    def __init__(
        self,
        q,
        k,
        v,
        mask=None,
        visible=None,
        *,
        inside=None,
        gradients=True,
        plain_options=None,
        unit_normal=True,
        **options,
    ):
        dout = torch.randn(*q.shape[:-1], v.shape[-1], device=q.device).to(q.dtype) if gradients else None
        self.expected = Expected(q, k, v, visible, dout, **(options if plain_options is None else plain_options))
        if inside is not None:
            q, dout = (None if tensor is None else with_nan(tensor, ~inside.any(3)) for tensor in (q, dout))
            k, v = (with_nan(tensor, ~inside.any(2)) for tensor in (k, v))
        self.arguments, self.options, self.unit_normal = (q, k, v, mask), {"dout": dout, **options}, unit_normal

    def check(self, target):
        results = target.run(*self.arguments, **self.options)
        self.expected.assert_matches(results, unit_normal=self.unit_normal)
        if target.backend == "sm90" and not self.options.get("dropout_p"):
            self.check_out_alone(target, results.out)
        return results

    @torch.no_grad()
    def check_out_alone(self, target, expected):
        """Without an lse to store, sm90's forward kernels end a job in another way."""
        options = {name: value for name, value in self.options.items() if name not in ("dout", "dlse")}
        dirty_allocator(expected)
        assert_identical([target.attention(*self.arguments, **options)], [expected])


class Expected:
    """Plain attention in float64, and in the inputs' dtype to learn what error that dtype allows."""

    def __init__(self, q, k, v, visible=None, dout=None, dlse=None, **options):
        def own(value):  # the caller may write to it before `plain` reads it
            return value.detach().clone() if isinstance(value, torch.Tensor) else value

        visible = None if visible is None else visible.to(q.device, copy=True)
        self._attention = partial(reference.attention, visible=visible, **{n: own(x) for n, x in options.items()})
        self._tensors = [own(tensor) for tensor in (q, k, v, dout, dlse)]
        self.dtype = q.dtype
        self.exact = shared_results.get(
            [*self._tensors, visible, *sorted(options), *(options[name] for name in sorted(options))],
            lambda: differentiate(self._attention, q.double(), k.double(), v.double(), dout, dlse),
        )

    @cached_property
    def plain(self):
        """On demand: few errors need its allowance, and many processors are very slow in half precision."""
        return differentiate(self._attention, *self._tensors)

    def assert_matches(self, results, *, unit_normal=True):
        """The bound on the relative L2 error holds only for unit-normal inputs, with scores scaled up to 4 times."""
        assert_lse_close(results.lse, self.exact.lse)
        names = [name for name in ("out", "dq", "dk", "dv") if getattr(self.exact, name) is not None]
        magnitude = max(largest(getattr(self.exact, name)) for name in names)
        for name in names:
            got, exact = getattr(results, name), getattr(self.exact, name)
            assert got.shape == exact.shape, name
            if self.dtype in EPSILONS:
                error = largest(got.double() - exact)
                bound = EPSILONS[self.dtype] * torch.finfo(self.dtype).eps * magnitude
                if error > bound:
                    bound += 2 * largest(getattr(self.plain, name).double() - exact)
                assert error <= bound, f"{name}: largest error {error:.3g}, allowed {bound:.3g}"
            if self.dtype not in EPSILONS or (unit_normal and exact.count_nonzero() >= FEWEST_FOR_L2):
                assert_l2_close(got, exact, self.dtype, name)
        keyless = self.exact.lse == -math.inf
        assert not results.out[keyless].any()
        assert results.dq is None or not results.dq[keyless].any()


def assert_l2_close(got, exact, dtype, name="out"):
    """Anything but `out` is a gradient, and is allowed twice as much."""
    error, size = (got.double() - exact).norm().item(), exact.norm().item()
    allowed = RELATIVE_L2[dtype] * (1 if name == "out" else 2)
    assert error <= allowed * size, f"{name}: L2 error {error:.3g} of {size:.3g}, allowed share {allowed:.3g}"


def assert_lse_close(got, exact):
    assert got.shape == exact.shape
    error = (got.double() - exact).abs()
    close = torch.where(exact.isfinite(), error <= (3e-5 * exact.abs()).clamp(min=1e-5), got == exact)
    assert close.all(), f"lse: {got[~close][:4].tolist()} should be {exact[~close][:4].tolist()}"


def assert_identical(first, second):
    """Two sequences of tensors, such as `Results`, hold the same numbers, and no NaN."""
    differences = [
        f"result {index} differs{_where_unequal(a, b)}"
        for index, (a, b) in enumerate(zip(first, second, strict=True))
        if not ((a is None and b is None) or torch.equal(a, b))
    ]
    assert not differences, "; ".join(differences)


def _where_unequal(a, b):
    """A rare failure must tell a changed order of sums from a wrong result."""
    if a.shape != b.shape:
        return " in shape"
    places = (a != b).nonzero()
    extent = f"from {places.amin(0).tolist()} to {places.amax(0).tolist()}"
    return f" in {len(places)} places {extent}, by up to {largest(a.double() - b.double()):.3g}"


def assert_repeats(first, second):
    """Two sequences that end in dq, dk and dv are identical, but for the order in which a GPU sums dq."""
    assert_identical([*first[:-3], *first[-2:]], [*second[:-3], *second[-2:]])
    is_unordered = first[-3].is_cuda and first[-3].element_size() == 2
    last_bit = torch.finfo(first[-3].dtype).eps if is_unordered else 0
    torch.testing.assert_close(first[-3], second[-3], rtol=last_bit, atol=1e-6 * largest(first[-3]) * is_unordered)


def differentiate(function, q, k, v, dout=None, dlse=None):
    """The `Results` of a function from q, k and v to `(out, lse)`."""
    if dout is None:
        with torch.no_grad():
            return Results(*function(q, k, v))
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    out, lse = function(*leaves)
    pairs = [(result, grad.to(result.dtype)) for result, grad in ((out, dout), (lse, dlse)) if grad is not None]
    gradients = torch.autograd.grad([result for result, _ in pairs], leaves, [grad for _, grad in pairs])
    return Results(out.detach(), lse.detach(), *gradients)


def with_nan(tensor, tokens):
    """A copy of `[(B), S, H, D]` with NaN in the tokens that `[B, 1, S]` marks."""
    return tensor.masked_fill(tokens.to(tensor.device).reshape(*tensor.shape[:-2], 1, 1), math.nan)


def dirty_allocator(*likes):
    """Leaves NaN in the free blocks that results of these sizes are likely to get."""
    blocks = [torch.full(like.shape, math.nan, dtype=like.dtype, device=like.device) for like in likes * 2]
    del blocks


def kernels_among(names, function):
    """Those of the `names` that are part of the name of a GPU kernel that the function launches."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    return [name for name in names if any(name in event.key for event in profile.key_averages())]


def largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0
