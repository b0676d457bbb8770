from jax_ops.cli import command

command()
