"""Time experiments' training steps through the real loop, beside plain Flax.

python -m experiments.throughput cifar10_vgg fashion_cnn
python -m experiments.throughput my_script.py --data fashion_mnist_sample
python -m experiments.throughput --peers    # also Keras and PyTorch
"""

from pathlib import Path

from imgcls_jax.benchmark.command import main

if __name__ == "__main__":
    main(scripts=Path(__file__).parent)
