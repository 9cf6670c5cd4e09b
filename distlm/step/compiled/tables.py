"""The tables of a step give each layer its way to a parameter: a working set of rows, or the whole of it."""

from collections.abc import Sequence

from distlm.model.parameter import Parameter
from distlm.step.compiled.dense import DenseTable
from distlm.step.compiled.working_set import WorkingSet


class Tables:
    """Layers that share a parameter get the same object, so that it is updated once."""

    def __init__(self, encoder_parameters: Sequence[Parameter]) -> None:
        self.encoder_weights = sum(each.value.numel() for each in encoder_parameters)
        self.by_row: dict[Parameter, WorkingSet] = {}
        self.whole: dict[Parameter, DenseTable] = {}

    def dense(self, parameter: Parameter) -> DenseTable:
        if parameter not in self.whole:
            self.whole[parameter] = DenseTable(parameter)
        return self.whole[parameter]

    def working_set(self, parameter: Parameter) -> WorkingSet:
        if parameter not in self.by_row:
            self.by_row[parameter] = WorkingSet(parameter.ownership.total, parameter.value.shape[1])
        return self.by_row[parameter]
