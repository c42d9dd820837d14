"""Every architecture that transformers can build tiny gives eager attention's results, or says that it cannot.

With `SWEEP_REPORT=FILE`, each outcome is added to that file. Run this module on the file to count the latest ones.
"""

import contextlib
import json
import os
import signal
import sys
from collections import Counter
from functools import partial, wraps
from itertools import chain
from unittest import mock

import huggingface_hub
import pytest
import tiny_models
import torch
import transformers
from tiny_models import BATCH, TOKENS
from torch.overrides import TorchFunctionMode

import spanattn.compat.transformers as integration

pytestmark = [pytest.mark.stress, pytest.mark.filterwarnings("ignore")]

# Of processor time. Models with linear attention take half a minute to compile, with eager attention too.
SECONDS_TO_FIND, SECONDS_A_CASE = 30, 120
LENGTHS = [5, TOKENS - 5]
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS]).repeat(BATCH, 1)
OFFSETS = torch.tensor([0, *LENGTHS * BATCH]).cumsum(0).int()
FLATTENED = {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS, "max_length_q": 7, "max_length_k": 7}

integration.register()


class TooSlow(BaseException):
    pass


@contextlib.contextmanager
def time_limit(seconds=SECONDS_A_CASE):
    def stop(*_):
        raise TooSlow

    previous = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


@pytest.fixture(autouse=True)
def _offline_and_without_gradients(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)  # a few default configs name a checkpoint
    with torch.no_grad():
        yield


def forward(model, inputs, valid=None):
    """The main output, without the padding."""
    torch.manual_seed(0)
    out = model(**{name: value.clone() if torch.is_tensor(value) else value for name, value in inputs.items()})
    while not torch.is_tensor(out):
        out = next(item for item in (out.values() if isinstance(out, dict) else out) if item is not None)
    assert out.is_floating_point()
    return out[valid.bool()] if valid is not None and out.shape[:2] == valid.shape else out


def first_that_runs(model):
    error = LookupError("no known input")
    for inputs in tiny_models.inputs(model):
        try:
            assert not forward(model, inputs).isnan().any()
            return inputs
        except Exception as caught:
            error = caught
    raise error


def parts(model):
    return [(path, part) for path, part in model.named_modules() if isinstance(part, transformers.PreTrainedModel)]


def tiny(architecture):
    """A config, the path of the whole model or else of a part that runs, that with eager attention, and its inputs."""
    errors, built = [], []
    for config in tiny_models.configs(architecture):
        try:
            built.append((config, model := tiny_models.build(architecture, config, "eager")))
            return config, "", model, first_that_runs(model)
        except Exception as error:
            errors.append(error)
    for config, model in built[:2]:
        for path, part in sorted(parts(model)[1:], key=lambda item: item[1].main_input_name != "input_ids"):
            with contextlib.suppress(Exception):
                return config, path, part, first_that_runs(part)
    raise errors[0]


def padding(inputs, left=3, right=2):
    main = inputs.get("input_ids", next(iter(inputs.values())))
    mask = torch.ones(main.shape[:2], dtype=torch.int64)
    mask[0, :left] = mask[1, mask.shape[1] - right :] = 0
    return mask


def beside_documents(inputs):
    """An encoder's padding reaches all of a decoder's output, so there the mask is of ones."""
    return padding(inputs, left=0, right=0 if "decoder_input_ids" in inputs else 2)


def padded(model, inputs, left=3):
    mask = padding(inputs, left, 2 if "input_ids" in inputs else next(iter(inputs.values())).shape[1] // 3)
    return forward(model, {**inputs, "attention_mask": mask}, None if "decoder_input_ids" in inputs else mask)


def packed(model, inputs, **more):
    return forward(model, {**inputs, "position_ids": POSITIONS, **more}, more.get("attention_mask"))


class BlockDiagonal(TorchFunctionMode):
    """Hides the other document from every softmax of the text over itself."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ == "softmax" and args[0].shape[-2:] == (TOKENS, TOKENS):
            is_first = torch.arange(TOKENS) < LENGTHS[0]
            args = (args[0].masked_fill(is_first[:, None] != is_first, -torch.inf), *args[1:])
        return function(*args, **(kwargs or {}))


def separated(model, inputs, valid=None):
    """Ways to make eager attention keep the documents apart, which it only does without a mask or a cache."""

    def alone(document):
        columns = slice(0, LENGTHS[0]) if document == 0 else slice(LENGTHS[0], None)
        whole = {"input_ids": inputs["input_ids"], "position_ids": POSITIONS, "attention_mask": valid}
        return forward(model, {**inputs, **{name: t[:, columns] for name, t in whole.items() if t is not None}})

    for way in (partial(packed, model, inputs, use_cache=False), lambda: torch.cat([alone(0), alone(1)], 1)):
        yield lambda way=way: way() if valid is None else way()[valid.bool()]

    def encoded_apart():
        encoded = [model.get_encoder()(input_ids=part)[0] for part in inputs["input_ids"].split(LENGTHS, 1)]
        outputs = transformers.modeling_outputs.BaseModelOutput(torch.cat(encoded, 1))
        return packed(model, inputs, encoder_outputs=outputs, **({} if valid is None else {"attention_mask": valid}))

    def hidden_from_softmax():  # for models that pool their tokens, or mix them outside attention
        with BlockDiagonal():
            return packed(model, inputs, **({} if valid is None else {"attention_mask": valid}))

    yield from (encoded_apart, hidden_from_softmax)


def generated(model, inputs, cache):
    inputs = {name: value for name, value in inputs.items() if name != "decoder_input_ids"}
    inputs.update({"attention_mask": padding(inputs, right=0)} if "input_ids" in inputs else {})
    options = {"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "disable_compile": True}
    torch.manual_seed(0)
    out = model.generate(
        **inputs, **options, cache_implementation=cache, output_logits=True, return_dict_in_generate=True
    )
    return torch.stack(out.logits)


def tower(model, inputs, path):
    """As a model calls it that hands on its text's offsets."""
    return forward(model.get_submodule(path), {**inputs, **FLATTENED})


def cases(model, inputs):
    """Each has a name, a function of the model, and functions that give the results that are right besides eager's."""
    right = beside_documents(inputs) if "input_ids" in inputs else None
    yield "plain", partial(forward, inputs=inputs), ()
    if "pixel_values" not in inputs or "input_ids" in inputs:
        # A pooled output may be read from a token of the left padding, whose value means nothing.
        is_by_token = forward(model, inputs).shape[:2] == (BATCH, TOKENS)
        yield "padded", partial(padded, inputs=inputs, left=3 if is_by_token else 0), ()
    if "input_ids" in inputs:
        yield "packed", partial(packed, inputs=inputs, use_cache=False), separated(model, inputs)
        yield "packed and padded", partial(packed, inputs=inputs, attention_mask=right), separated(model, inputs, right)
        yield "packed by offsets", partial(packed, inputs=inputs, **FLATTENED), separated(model, inputs)
    if model.can_generate():
        yield "cached", partial(generated, inputs=inputs, cache=None), ()
        yield "static cache", partial(generated, inputs=inputs, cache="static"), ()
    for path, part in parts(model):
        if part.config is not model.config and "input_ids" in inputs:
            with contextlib.suppress(Exception):
                if not {"input_ids", "decoder_input_ids"} & (media := first_that_runs(part)).keys():
                    yield f"tower: {path}", partial(tower, inputs=media, path=path), ()


class EagerFails(Exception):
    """The compiler cannot run the model with eager attention either."""


def freshly_compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="eager")


def compiled_cases(model, inputs):
    def compiled(run):
        def case(each):
            if each is model:
                return run(model)
            try:
                return run(freshly_compiled(each))
            except Exception:
                try:
                    run(freshly_compiled(model))
                except Exception as error:
                    raise EagerFails(one_line(error)) from error
                raise

        return case

    def miscompiled(run):
        """The compiler changes a few models' results whatever their attention is."""
        yield lambda: run(freshly_compiled(model))

    if "input_ids" not in inputs:
        yield "compiled", compiled(partial(forward, inputs=inputs)), ()
        return
    right = beside_documents(inputs)
    run = partial(packed, inputs=inputs, attention_mask=right)
    try:
        run(model)
    except Exception:
        yield "compiled", compiled(partial(padded, inputs=inputs, left=0)), ()
    else:
        yield "compiled", compiled(run), chain(separated(model, inputs, right), miscompiled(run))


def batched(model, ids):
    """The logits of every step of continuous batching, whose worker would only log an error."""
    steps, forward = [], model.forward

    def recorded(*arguments, **keywords):
        if "write_index" not in keywords:  # a trial that only finds the cache's shapes
            return forward(*arguments, **keywords)
        try:
            steps.append(forward(*arguments, **keywords))
        except Exception as error:
            steps.append(error)
            raise
        return steps[-1]

    with mock.patch.object(model, "forward", wraps(forward)(recorded)):
        model.generate_batch(
            [ids[0].tolist(), ids[1, :3].tolist()],
            transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1, pad_token_id=0),
            transformers.ContinuousBatchingConfig(page_size=8, num_blocks=32, max_batch_tokens=8),
            progress_bar=False,
        )
    for step in steps:
        if isinstance(step, Exception):
            raise step
    assert len(steps) > 3
    return torch.cat([step.logits.flatten() for step in steps])


def batched_with_own_attention(model, ids):
    """Continuous batching swaps the model's eager function for one that leaves out the softcap."""

    def own(module, *arguments, **keywords):
        return sys.modules[type(module).__module__].eager_attention_forward(module, *arguments, **keywords)

    with mock.patch.dict(transformers.AttentionInterface._global_mapping, {"paged|eager": own}):
        return batched(model, ids)


def batched_cases(model, inputs):
    if model.can_generate() and "input_ids" in inputs and not model.config.is_encoder_decoder:
        ids = inputs["input_ids"]
        yield "batched", partial(batched, ids=ids), [partial(batched_with_own_attention, model, ids)]


def error_of(got, expected):
    """NaN agrees with nothing."""
    if got.shape != expected.shape or expected.isnan().any() or got.isnan().any():
        return float("inf")
    if not torch.equal(got.isfinite(), expected.isfinite()):
        return float("inf")
    finite = expected.isfinite() & (expected.abs() < 1e8)  # some models hide logits under the lowest float
    return float((got - expected)[finite].norm() / expected[finite].norm().clamp(min=1e-20))


def one_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


class ZerosWithoutKeys(TorchFunctionMode):
    """Eager attention spreads a query that sees no key over all of them, or gives it NaN. We give zeros."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, is_softmax = function(*args, **(kwargs or {})), function.__name__ == "softmax"
        return result.masked_fill((args[0] < -1e30).all(-1, keepdim=True), 0) if is_softmax else result


def outcome(eager, ours, run, others):
    try:
        with time_limit():
            expected = run(eager)
    except (Exception, TooSlow) as error:
        return "eager fails", one_line(error)
    try:
        with time_limit():
            got = run(ours)
    except TooSlow:
        return "too slow", ""
    except EagerFails as error:
        return "eager fails", str(error)
    except Exception as error:
        names_a_layer = any(str(error).startswith(f"{type(module).__name__} ") for module in ours.modules())
        is_unknown = isinstance(error, KeyError) and error.args == ("spanattn",)  # the model has a table of its own
        return "refused" if names_a_layer or is_unknown else "crashes", one_line(error)
    if (error := error_of(got, expected)) < 1e-4:
        return "same", "as eager"
    for other in others:
        with contextlib.suppress(Exception):
            if error_of(got, other()) < 1e-4:
                return "same", "as eager in another way"
    with ZerosWithoutKeys():
        with_zeros = run(eager)
    if error_of(got, with_zeros) < 1e-4:
        # The NaN of a query without keys reaches the real tokens in the next layer.
        return "eager gives NaN" if expected.isnan().any() else "zeros at padding", ""
    if with_zeros.isnan().any() and torch.equal(got.isnan(), with_zeros.isnan()):
        is_number = ~got.isnan()
        if error_of(got[is_number], with_zeros[is_number]) < 1e-4:
            return "eager fails", "NaN from both, whatever a query without keys is given"
    return "differs", f"by {error:.2g}"


def report(architecture, case, result, detail):
    if path := os.environ.get("SWEEP_REPORT"):
        with open(path, "a") as file:
            file.write(json.dumps([architecture, case, result, detail]) + "\n")


@pytest.mark.parametrize("kind", [cases, compiled_cases, batched_cases], ids=["uncompiled", "dynamo", "batched"])
@pytest.mark.parametrize("architecture", tiny_models.ARCHITECTURES)
def test_no_silent_difference(architecture, kind, monkeypatch):
    try:
        with time_limit(SECONDS_TO_FIND):
            config, path, eager, inputs = tiny(architecture)
    except (Exception, TooSlow) as error:
        report(architecture, "build", "not tiny", one_line(error))
        pytest.skip(f"no tiny model runs with eager attention: {one_line(error)}")
    try:
        ours = tiny_models.build(architecture, config, "spanattn").get_submodule(path)
    except (KeyError, ValueError) as error:  # transformers' own refusal
        assert "spanattn" in str(error)  # noqa: PT017
        return report(architecture, "build", "refused", one_line(error))
    ours.load_state_dict(eager.state_dict())

    with monkeypatch.context() as patch, contextlib.suppress(Exception):
        calls = []
        patch.setattr(integration, "attention", lambda *_, **__: calls.append(1) or 1 / 0)
        forward(ours, inputs)
    report(architecture, "build", "calls spanattn" if calls else "other attention", path)

    faults = {}
    for case, run, others in kind(eager, inputs):
        result, detail = outcome(eager, ours, run, others)
        report(architecture, case, result, detail)
        if result in ("differs", "crashes", "too slow"):
            faults[case] = f"{result} {detail}"
    assert not faults


if __name__ == "__main__":
    with open(sys.argv[1]) as lines:
        latest = {(architecture, case): result for architecture, case, result, _ in map(json.loads, lines)}
    for (architecture, case), result in list(latest.items()):
        if (case, result) == ("plain", "refused"):
            latest[architecture, "build"] = "refused"
    # A model with attention of its own is run too, but would flatter the counts.
    counts = Counter(
        (case.partition(":")[0], result)
        for (architecture, case), result in latest.items()
        if case == "build" or latest[architecture, "build"] == "calls spanattn"
    )
    for (case, result), count in sorted(counts.items()):
        print(f"{case:20}{result:18}{count:4}")
