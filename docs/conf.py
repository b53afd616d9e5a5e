"""Sphinx's settings, for ``make docs``."""

import subpixel

project, release = "subpixel", subpixel.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", "subpixel", False
myst_heading_anchors = 4

autodoc_default_options = {"members": True}  # those of `__all__`
autodoc_inherit_docstrings = False
autodoc_typehints = "none"  # an array's type is Any, since it may come from any framework
napoleon_use_ivar = True
