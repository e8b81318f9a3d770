from imgcls_jax.cli import imgcls

imgcls()
