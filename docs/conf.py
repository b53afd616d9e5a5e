"""Sphinx's settings, for ``make docs``."""

import subpixel

project, release = "subpixel", subpixel.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", "subpixel", False
myst_heading_anchors = 4

autodoc_default_options = {"members": True}  # those of `__all__`
autodoc_inherit_docstrings = False
autodoc_typehints = "none"  # the docstrings say more than the types, which cover three frameworks at once
napoleon_use_ivar = True
