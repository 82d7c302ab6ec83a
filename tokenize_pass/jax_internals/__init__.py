"""Everything that is private to JAX or differs between its versions. No other folder may know either.

To follow a new JAX release, run the tests and mend this folder.
"""

from tokenize_pass.jax_internals import versions

try:
    from tokenize_pass.jax_internals import constructs, custom_rules, effect, jaxprs, patches, source_lines
except (ImportError, AttributeError) as error:
    raise versions.missing_from_jax(f"one of JAX's internals ({error})") from error

__all__ = ["constructs", "custom_rules", "effect", "jaxprs", "patches", "source_lines", "versions"]
