"""Image classification in pure JAX. Declare an `Experiment`, then `run` it or hand it to `main`.

The public names are listed in __init__.pyi. Each is imported on first use, so that `imgcls --help`
and the data commands never wait for JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
