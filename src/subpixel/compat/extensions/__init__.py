"""Stand-ins for the compiled modules that research repositories build for themselves."""


def install() -> None:
    """Supply the modules from now on, until ``unpatch()``."""
