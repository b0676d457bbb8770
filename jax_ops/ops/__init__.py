"""The operations, a module for each family. Their public names are those that `jax_ops` exports."""
