"""Other frameworks' default initialisers, so that a reference network starts as its original."""

import flax.linen as nn

KERAS = nn.initializers.glorot_uniform()
PYTORCH = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
