"""What each of ATen's operators does to the graph, where a row of the batch is among its arguments.

A rule takes the operator's arguments in order, with a `Shadow` for each tensor that has rows and a `Weight` for each
other, and returns a shadow for each result, or None for one that cannot be used.
"""

from torch_rnn._compiler.rules.noise import NoiseRules
from torch_rnn._compiler.rules.products import ProductRules


class Rules(ProductRules, NoiseRules):
    pass
