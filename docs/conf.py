"""Sphinx's settings. Build the site with `sphinx-build -W docs build/site`."""

import shmstage

project, release = "shmstage", shmstage.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_show_copyright = False
html_theme_options = {"page_width": "1200px"}
myst_heading_anchors = 3
default_role = "code"
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True
napoleon_custom_sections = [("Options", "params_style"), "Lifetime"]
