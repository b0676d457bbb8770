import sys

from jax_ops.cli import main

sys.exit(main())
