"""Output layers over one range of rows, behind the interface in `layer`."""

from distlm.softmax.exact import ExactSoftmax
from distlm.softmax.layer import OutputLayer
from distlm.softmax.sampled import SampledSoftmax
from distlm.softmax.tree import TreeSoftmax

LAYERS: dict[str, type[OutputLayer]] = {"exact": ExactSoftmax, "sampled": SampledSoftmax, "tree": TreeSoftmax}
