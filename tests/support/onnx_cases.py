"""ONNX's own test cases for an operator."""

import importlib

import torch


def onnx_node_cases(operator, module):
    """(attributes, inputs, outputs) for each case in `onnx.backend.test.case.node.<module>`."""
    import onnx
    from onnx.backend.test.case import node

    # Cases register on import. ONNX's loader would import every operator's, which takes many seconds.
    importlib.import_module(f"{node.__name__}.{module}")
    return [
        (
            {item.name: onnx.helper.get_attribute_value(item) for item in case.model.graph.node[0].attribute},
            *([torch.tensor(array) for array in arrays] for arrays in case.data_sets[0]),
        )
        for case in node._NodeTestCases
        if [step.op_type for step in case.model.graph.node] == [operator]
    ]
