"""Builds the manual as a site. From the repository's root: sphinx-build -W -c docs . build/site"""

project = "lazyclip"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
html_theme = "furo"
default_role = "code"
myst_heading_anchors = 4
napoleon_use_ivar = True
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
# The drop-in's base class is LeRobot's, which the site does not need.
autodoc_mock_imports = ["lazyclip._lerobot.drop_in.lerobot_private"]
