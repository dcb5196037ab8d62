"""A feature that no kernel declares is lowered or refused. It is never ignored."""

import collections
import inspect

import numpy as np
import pytest

import voxconv
from helpers import Arrays, assert_same, rounded_reference
from voxconv import _lowering
from voxconv._arrays.tensor import Tensor
from voxconv._ops import options
from voxconv._ops.conv import Epilogue, Geometry
from voxconv._ops.features import features
from voxconv._ops.norm import Normalization
from voxconv._ops.operands import Operands
from voxconv._runtime import call, path, planning


def with_field(part, name, default, value):
    """The part of an op as it would be if its class gained a field."""
    kind = collections.namedtuple(
        type(part).__name__,
        [*part._fields, name],
        defaults=[*part._field_defaults.values(), default],
    )
    return kind(*part, value)


@pytest.fixture
def change_ops(monkeypatch):
    """Has the validator change each op that it makes."""

    def install(change):
        def validate(*arguments):
            op, result = original(*arguments)
            return change(op), result

        monkeypatch.setattr(call, "validate", validate)
        monkeypatch.setattr("voxconv._runtime.dispatch.run", path.Path().run)

    original = call.validate
    yield install
    planning._plan.cache_clear()


def operands():
    make = Arrays("float32")
    return make(2, 8, 1, 3, 4), make(8, 8, 3, 1, 2), make(8)


def assert_refused(backend, feature, **keywords):
    input, weight, bias = operands()
    keywords |= {"padding": "causal", "backend": backend}
    out = np.full_like(input, 7)
    for attempt in (
        lambda: voxconv.conv3d(input, weight, bias, out=out, **keywords),
        lambda: voxconv.plan(input, weight, bias, **keywords),
        lambda: voxconv.prepare(weight, bias, **keywords)(input, out=out),
        lambda: voxconv.prepare(weight, bias, tune=True, **keywords)(input, out=out),
    ):
        with pytest.raises(
            ValueError, match=f"no kernel of the {backend} back end takes {feature}"
        ):
            attempt()
    assert (out == 7).all()


NEW_FIELDS = {
    "clamp": lambda op: op._replace(epilogue=with_field(op.epilogue, "clamp", None, 6.0)),
    "blur": lambda op: op._replace(prologue=with_field(op.prologue, "blur", (1, 1, 1), (1, 2, 2))),
    "twisted": lambda op: op._replace(geometry=with_field(op.geometry, "twisted", False, True)),
    "noise": lambda op: op._replace(
        epilogue=with_field(op.epilogue, "noise", None, op.destination)
    ),
    "normed_clamp": lambda op: op._replace(
        prologue=op.prologue._replace(norms=(with_field(Normalization(), "clamp", None, 6.0),))
    ),
}


@pytest.mark.parametrize("name", NEW_FIELDS)
def test_a_new_field_is_refused(backend, change_ops, name):
    change_ops(NEW_FIELDS[name])
    assert_refused(backend, name)


def test_a_new_field_at_its_default_asks_for_nothing(backend, change_ops):
    change_ops(lambda op: op._replace(epilogue=with_field(op.epilogue, "clamp", None, None)))
    arrays, keywords = operands(), {"padding": "causal", "backend": backend}
    assert_same(voxconv.conv3d(*arrays, **keywords), rounded_reference(*arrays, **keywords))


@pytest.mark.parametrize(
    ("choices", "option", "name"),
    [("ACTIVATIONS", "activation", "mish"), ("PADDING_MODES", "padding_mode", "symmetric")],
)
def test_a_new_value_of_an_option_is_refused(backend, monkeypatch, choices, option, name):
    monkeypatch.setattr(options, choices, (*getattr(options, choices), name))
    assert_refused(backend, name, **{option: name})


def test_a_new_kind_or_activation_of_a_norm_is_refused(backend, monkeypatch):
    monkeypatch.setattr(options, "NORM_KINDS", (*options.NORM_KINDS, "l1"))
    monkeypatch.setattr(options, "ACTIVATIONS", (*options.ACTIVATIONS, "mish"))
    input, weight, _ = operands()
    for name, keywords in (("l1", {"kind": "l1"}), ("mish", {"kind": "rms", "activation": "mish"})):
        with pytest.raises(ValueError, match=f"back end takes {name}"):
            voxconv.norm(input, **keywords, backend=backend)
        with pytest.raises(ValueError, match=f"back end takes .*normed_{name}"):
            voxconv.conv3d(voxconv.Normed(input, **keywords), weight, padding=1, backend=backend)


def test_a_new_field_with_a_lowering_is_right_at_once(backend, change_ops, monkeypatch):
    def in_two_steps(op, taken_in):
        if not hasattr(op.geometry, "twice"):
            return [op]
        once = op._replace(geometry=Geometry(*op.geometry[:-1]))
        between = Tensor.packed(op.destination.shape, "float32", buffer="between")
        first = once._replace(destination=between, epilogue=Epilogue())
        return [first, once._replace(sources=(between,))]

    change_ops(lambda op: op._replace(geometry=with_field(op.geometry, "twice", False, True)))
    rewrites = [_lowering.Rewrite(in_two_steps, features("twice")), *_lowering.REWRITES]
    monkeypatch.setattr(_lowering, "REWRITES", rewrites)
    input, weight, bias = operands()
    keywords = {"padding": "causal", "backend": backend}
    expected = rounded_reference(
        rounded_reference(input, weight, **keywords), weight, bias, **keywords
    )
    prepared = voxconv.prepare(weight, bias, **keywords)
    for _ in range(2):
        assert_same(voxconv.conv3d(input, weight, bias, **keywords), expected)
        assert_same(prepared(input), expected)
    assert voxconv.plan(input, weight, bias, **keywords).workspace_bytes >= expected.nbytes


@pytest.mark.parametrize(
    "function",
    [
        voxconv.conv3d,
        voxconv.plan,
        voxconv.prepare,
        voxconv.check,
        voxconv.reference.conv3d,
        voxconv.conv_transpose3d,
        voxconv.reference.conv_transpose3d,
    ],
)
def test_every_public_argument_has_a_field_to_go_to(function):
    own = {"device", "tune", "output", "sample"}
    assert set(inspect.signature(function).parameters) <= {
        *options.Keywords._fields,
        *Operands._fields,
        *own,
    }
