"""A package, so that tests find these and not the `examples` that Opacus installs."""
