"""Models as files that need no lifestream: NumPy arrays, or an ONNX graph."""

from __future__ import annotations

import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lifestream.adapt.aligning.state_map import StateMap
from lifestream.adapt.linear import Linear
from lifestream.core.arrays import Rows
from lifestream.core.errors import DataError
from lifestream.core.features.encoding import Encoding
from lifestream.life.model import Model

_OPSET, _IR_VERSION = 17, 8
"""Old enough for any runtime of the last few years."""
_CONSTRAINTS = "keep_zeros", "nonnegative"


@dataclass(frozen=True, eq=False)
class Portable:
    """A map of named columns. With `classes`, its outputs are their logits."""

    columns: Sequence[str]
    map: StateMap
    classes: Rows | None = None
    about: Mapping[str, Any] = field(default_factory=dict)
    """Single numbers or texts to record, such as the model's version."""
    encoding: Encoding | None = None
    """With it, the map takes a feature for each level of a category, and NaN for a gap."""

    def encoded(self, name: str) -> bytes:
        """The content of a file with this name, which must end in .npz or .onnx."""
        if name.lower().endswith(".onnx"):
            return self._onnx()
        if not name.lower().endswith(".npz"):
            raise DataError(f"The exported model {name} must end in .npz or .onnx.")
        arrays = self._arrays() | {"columns": np.array(self._names, str), **self.about}
        np.savez(file := io.BytesIO(), allow_pickle=False, **arrays)
        return file.getvalue()

    @property
    def _names(self) -> Sequence[str]:
        return self.encoding.names(self.columns) if self.encoding else self.columns

    def _arrays(self) -> dict[str, Rows]:
        linear, types, offsets = self.map.linear, self.map.membership, self.map.offsets
        arrays: dict[str, Rows] = {"weights": linear.matrix, "bias": linear.bias}
        if types and offsets is not None:
            arrays |= {"gate_weights": types.matrix, "gate_bias": types.bias, "offsets": offsets}
        if drift := self.map.drift:
            arrays |= {
                "drift": drift.coefficients,
                "span": drift.span,
                "order": np.array(drift.column),
            }
        arrays |= {name: np.array(True) for name in _CONSTRAINTS if getattr(self.map, name)}
        if self.encoding:
            arrays["fill"] = self.encoding.fill
        if self.classes is not None:
            arrays["classes"] = np.array(self.classes.tolist())
        return arrays

    def _onnx(self) -> bytes:
        """It takes and gives float32, and computes in float64, as columns may nearly cancel."""
        try:
            from onnx import TensorProto, helper, numpy_helper
        except ImportError:
            raise DataError("Writing ONNX needs one more package: pip install onnx.") from None

        arrays, nodes = self._arrays(), list[Any]()

        def node(op: str, *inputs: str, name: str | None = None, **attributes: Any) -> str:
            name = name or f"{op}{len(nodes)}"
            nodes.append(helper.make_node(op, inputs, [name], **attributes))
            return name

        X = node("Cast", "X", to=TensorProto.DOUBLE)
        if "fill" in arrays:
            X = node("Where", node("IsNaN", "X"), "fill", X)
        given = X
        if "drift" in arrays:
            start, end = arrays.pop("span")
            arrays |= {
                "start": np.array(start),
                "end": np.array(end),
                "order": arrays["order"][None],
            }
            arrays |= {"middle": np.array((start + end) / 2), "half": np.array((end - start) / 2)}
            arrays["powers"] = np.arange(len(arrays["drift"]), dtype=float)
            order = node("Min", node("Max", node("Gather", X, "order", axis=1), "start"), "end")
            powers = node("Pow", node("Div", node("Sub", order, "middle"), "half"), "powers")
            X = node("Sub", X, node("MatMul", powers, "drift"))
        Y = node("Add", node("MatMul", X, "weights"), "bias")
        if "offsets" in arrays:
            logits = node("Add", node("MatMul", X, "gate_weights"), "gate_bias")
            Y = node("Add", Y, node("MatMul", node("Softmax", logits), "offsets"))
        if arrays.pop("keep_zeros", False):
            arrays["zero"] = np.array(0.0)
            Y = node("Where", node("Equal", given, "zero"), "zero", Y)
        if arrays.pop("nonnegative", False):
            arrays["zero"] = np.array(0.0)
            Y = node("Where", node("Less", given, "zero"), Y, node("Max", Y, "zero"))
        outputs, last = [], "Y"
        if "classes" in arrays:
            if arrays["classes"].dtype.kind == "U":
                arrays["classes"] = arrays["classes"].astype(object)
            node("Gather", "classes", node("ArgMax", Y, axis=1, keepdims=0), name="label")
            kind = helper.np_dtype_to_tensor_dtype(arrays["classes"].dtype)
            outputs.append(helper.make_tensor_value_info("label", kind, ["rows"]))
            Y, last = node("Softmax", Y), "probabilities"
        node("Cast", Y, name=last, to=TensorProto.FLOAT)
        inputs, width = arrays["weights"].shape
        outputs.append(helper.make_tensor_value_info(last, TensorProto.FLOAT, ["rows", width]))
        graph = helper.make_graph(
            nodes,
            "lifestream",
            [helper.make_tensor_value_info("X", TensorProto.FLOAT, ["rows", inputs])],
            outputs,
            [numpy_helper.from_array(array, name) for name, array in arrays.items()],
        )
        model = helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION
        )
        about = {"columns": list(self._names), **self.about}
        helper.set_model_props(model, {key: json.dumps(value) for key, value in about.items()})
        return model.SerializeToString()


def features_file(model: Model, columns: Sequence[str], name: str, /, **about: int) -> bytes:
    """The content of a file with a model's features, `(X - mean) @ components.T`."""
    model.feature_map.require_linear("Exporting")
    if not name.lower().endswith(".npz"):
        linear = Linear(model.components.T, -model.components @ model.mean)
        return Portable(columns, StateMap(linear), None, about, model.encoder).encoded(name)
    arrays: dict[str, Any] = {"mean": model.mean, "components": model.components, **about}
    arrays |= {"eigenvalues": model.eigenvalues, "fill": model.encoder.fill}
    names = np.array(model.encoder.names(columns))
    np.savez(file := io.BytesIO(), allow_pickle=False, columns=names, **arrays)
    return file.getvalue()
