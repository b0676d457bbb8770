"""Counts what XLA compiles, the small programs of eager jnp calls too."""

import contextlib

import jax


@contextlib.contextmanager
def counting_compiles():
    compiled = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            compiled.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
